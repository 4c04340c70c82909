#include "cluster/environment_builder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <iostream>

#include "base/digest.h"
#include "base/elements.h"
#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "cluster/installation.h"
#include "cluster/process.h"
#include "cluster/recipe.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAdvice =
    "; list what the job needs in requirements.txt, or pass --host-python to use each host's own Python as it is";

fs::path cache() {
  const auto home = get_variable("HOME");
  if (!home) fail("HOME is not set");
  return fs::path(get_variable("XDG_CACHE_HOME").value_or(*home + "/.cache")) / "covey" / "environments";
}

class Builder {
 public:
  explicit Builder(Recipe recipe) : recipe_(std::move(recipe)) {
    for (const auto& [name, version] : recipe_.launched_from.packages) pins_ += cat(name, "==", version, "\n");
    if (const auto& own = Installation::own()) {
      for (const std::string& part : own->parts) covey_parts_.push_back(own->site / part);
      needs_ = own->needs;
    } else if (fs::exists(recipe_.launched_from.covey_folder)) {
      covey_parts_.emplace_back(recipe_.launched_from.covey_folder);
    }
    folder_ = cache() / name();
  }

  // Jobs that need the same environment at once wait for the first one's build.
  fs::path provide() const {
    fs::create_directories(cache());
    const net::Fd lock(open((folder_.string() + ".lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!lock || flock(lock.get(), LOCK_EX) != 0) fail_errno("cannot write in " + cache().string());
    if (fs::exists(folder_ / "complete") && fs::exists(python())) return python();
    std::cout << "covey: building the job's Python environment from "
              << (recipe_.files.empty() ? "the launching one's packages" : join(recipe_.files, " and ")) << ", once\n"
              << std::flush;
    fs::remove_all(folder_);
    std::vector<std::string> create = {"venv", "--no-project", folder_};
    if (!recipe_.launched_from.version.empty())
      create.insert(create.end(), {"--python", recipe_.launched_from.version});
    run_uv(create);
    install();
    add_covey();
    replace_file(folder_ / "complete", "");
    return python();
  }

 private:
  [[nodiscard]] fs::path python() const { return folder_ / "bin" / "python"; }

  // One list of requirements may include another, or a file of constraints.
  [[nodiscard]] std::string name() const {
    std::map<std::string, std::string> files;
    for (const fs::path& file : fs::directory_iterator(".")) {
      const std::string base = file.filename();
      const bool may_be_included =
          base.ends_with(".txt") && (base.starts_with("requirements") || base.starts_with("constraints"));
      if (may_be_included || std::ranges::count(recipe_.files, base) > 0) files[base] = read_file(file, 64 * kMiB);
    }
    Sha256 digest;
    digest.add(cat(recipe_.launched_from.version, "\n", pins_, join(covey_parts_)));
    for (const auto& [base, content] : files) digest.add(cat(base, " ", content.size(), "\n")).add(content);
    return digest.hex().substr(0, 16);
  }

  void run_uv(std::vector<std::string> words) const {
    words.insert(words.begin(), {find_uv(), "--quiet"});
    const Command command{.arguments = words,
                          .variables = {{"VIRTUAL_ENV", folder_}, {"UV_PROJECT_ENVIRONMENT", folder_}},
                          .output = STDERR_FILENO};
    if (wait_for_exit(spawn(command)) != 0)
      fail("uv cannot build the job's environment, for the reason above", recipe_.files.empty() ? kAdvice : "");
  }

  void install() const {
    const fs::path pinned = folder_ / "pinned.txt";
    const fs::path needs = folder_ / "needs.txt";
    const fs::path overrides = folder_ / "overrides.txt";
    replace_file(pinned, pins_);
    replace_file(needs, join(needs_, "\n"));
    // Covey is the launcher's own, and never whatever an index has under that name.
    replace_file(overrides, "covey; sys_platform == 'never'\n");
    const bool is_locked = std::ranges::count(recipe_.files, "uv.lock") > 0;
    if (is_locked) {
      run_uv({"sync", "--frozen", "--no-install-project", "--no-install-package", "covey", "--python", python()});
    } else if (!recipe_.files.empty()) {
      // uv keeps the versions that its output file has already, wherever the requirements allow them.
      std::vector<std::string> compile = {"pip", "compile", "--overrides", overrides, "--output-file", pinned, needs};
      compile.insert(compile.end(), recipe_.files.begin(), recipe_.files.end());
      run_uv(compile);
    }
    run_uv({"pip", "install", "--overrides", overrides, "-r", needs, "-r", is_locked ? needs : pinned});
  }

  void add_covey() const {
    const auto facts = PythonFacts::of(python());
    if (!facts) fail(python().string(), " does not run");
    const fs::path site = folder_ / "lib" / ("python" + facts->version) / "site-packages";
    for (const fs::path& part : covey_parts_) fs::create_directory_symlink(part, site / part.filename());
    fs::create_symlink(own_executable(), folder_ / "bin" / "covey");
    if (Installation::own() && wait_for_exit(spawn({.arguments = {python(), "-I", "-c", "import covey"}})) != 0)
      fail("Python ", facts->version, " cannot import Covey on this host, for the reason above");
  }

  Recipe recipe_;
  std::string pins_;
  std::vector<fs::path> covey_parts_;
  std::vector<std::string> needs_;
  fs::path folder_;
};

std::string choose_python(const Recipe& recipe) {
  for (const std::string& candidate : recipe.candidates) {
    const auto facts = PythonFacts::of(candidate);
    if (facts && facts->has_all_of(recipe.launched_from)) return facts->executable;
  }
  // A system's or conda's Python has packages that PyPI lacks, so it cannot be made again from their names.
  if (recipe.files.empty() && !recipe.launched_from.is_virtual_environment) return "";
  return Builder(recipe).provide();
}

}  // namespace

int run_environment_builder() {
  const std::string python = choose_python(Recipe::read(get_variable(kRecipeVariable).value_or("")));
  std::cout << kPythonLine << python << "\n";
  return 0;
}

}  // namespace covey::cluster
