#include "cluster/recipe.h"

#include "base/environment.h"
#include "base/files.h"
#include "store/record.h"

namespace covey::cluster {

namespace fs = std::filesystem;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(PythonFacts, executable, version, is_virtual_environment, covey_folder,
                                                packages)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Recipe, launched_from, files, candidates)

namespace {

std::vector<std::string> listing_files(const fs::path& folder) {
  const fs::path project = folder / "pyproject.toml";
  // Many such files hold only the settings of tools.
  const bool is_project = fs::exists(project) && read_file(project, 16 * kMiB).find("[project]") != std::string::npos;
  if (is_project && fs::exists(folder / "uv.lock")) return {"uv.lock", "pyproject.toml"};
  std::vector<std::string> files;
  if (is_project) files.emplace_back("pyproject.toml");
  if (fs::exists(folder / "requirements.txt")) files.emplace_back("requirements.txt");
  return files;
}

}  // namespace

std::string Recipe::write_for(const std::vector<std::string>& command, const fs::path& folder, Launcher launcher) {
  Recipe recipe{.files = listing_files(folder)};
  const bool runs_python = is_python(command.at(0));
  // A job may be submitted from a laptop that has nothing but Covey.
  if (recipe.files.empty() && launcher == Launcher::submit) return "";
  const bool lists_travel = !recipe.files.empty() && launcher != Launcher::run;
  if (!runs_python && !lists_travel && !get_variable("VIRTUAL_ENV")) return "";
  const std::string program = runs_python ? command[0] : "python3";
  recipe.launched_from = PythonFacts::of(program).value_or(PythonFacts());
  if (recipe.launched_from.executable.empty() && recipe.files.empty()) return "";
  if (launcher != Launcher::submit && !recipe.launched_from.executable.empty())
    recipe.candidates = {recipe.launched_from.executable, fs::path(program).filename()};
  return store::to_record(recipe);
}

Recipe Recipe::read(std::string_view text) { return store::from_record<Recipe>(text); }

Assignment preparation_for(Assignment task, const std::string& recipe) {
  Assignment preparation{.command = {"environment"},
                         .is_own_verb = true,
                         .folder = std::move(task.folder),
                         .variables = std::move(task.variables),
                         .pin = false,
                         .remote = task.remote,
                         .timeout = task.timeout};
  preparation.variables[kRecipeVariable] = recipe;
  return preparation;
}

std::optional<std::string> python_in(std::string_view line) {
  if (!line.starts_with(kPythonLine)) return std::nullopt;
  return std::string(trim(line.substr(kPythonLine.size())));
}

bool is_python(const fs::path& program) {
  const std::string name = program.filename();
  constexpr std::string_view kName = "python";
  return name.starts_with(kName) && name.find_first_not_of("0123456789.", kName.size()) == std::string::npos;
}

bool is_virtual_environment(const fs::path& folder) {
  std::error_code no_folder;
  return fs::exists(folder / "pyvenv.cfg", no_folder);
}

}  // namespace covey::cluster
