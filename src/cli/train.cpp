#include <CLI/CLI.hpp>

#include "base/text.h"
#include "cli/verbs.h"
#include "cluster/process.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;

struct Arguments {
  cluster::Launch launch;
  std::string job;
  std::string out;
  std::string strategy;
  std::vector<std::string> settings;
  std::map<std::string, std::string> variables;
};

// Workers run in their copy of the synced folder.
std::string as_workers_see(const std::string& path, const std::string& synced) {
  if (synced.empty() || path.empty()) return path;
  const fs::path inside = fs::relative(path, synced);
  return inside.empty() || *inside.begin() == ".." ? fs::absolute(path) : inside;
}

fs::path trainer_path() { return cluster::own_executable().parent_path() / "covey-trainer"; }

}  // namespace

bool has_trainer() { return fs::exists(trainer_path()); }

std::string trainer_program() {
  if (!has_trainer()) {
    fail("job files need ", trainer_path().string(),
         ", which is built with LibTorch and is not in the Python package. In a checkout, put `./dev exec` before this "
         "command, or install as docs/cpp.md says");
  }
  return trainer_path();
}

Action define_train(CLI::App& verb) {
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("job", arguments->job, "The job file")->required()->check(CLI::ExistingFile);
  verb.add_option("--out", arguments->out, "The run's folder; by default runs/NAME. A run found there is resumed");
  verb.add_option("--strategy", arguments->strategy, "Overrides train.strategy");
  verb.add_option("--set", arguments->settings, "Overrides a key of the job file, as in optimizer.lr=0.01")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  add_launch_options(verb, arguments->launch);
  add_record_options(verb, arguments->variables, false);
  return [arguments] {
    cluster::Launch job = arguments->launch;
    const std::string out =
        arguments->out.empty() ? (fs::path("runs") / fs::path(arguments->job).stem()).string() : arguments->out;
    job.out = as_workers_see(out, job.sync);
    job.command = {trainer_program(), "train", as_workers_see(arguments->job, job.sync), job.out};
    job.command.insert(job.command.end(), arguments->settings.begin(), arguments->settings.end());
    if (!arguments->strategy.empty()) job.command.push_back("train.strategy=" + arguments->strategy);
    // These are set in this process, not in `job`. Variables in `job` would start a launcher, even under an outer one.
    for (const auto& [name, value] : arguments->variables) setenv(name.c_str(), value.c_str(), 1);
    return launch_or_become(job);
  };
}

}  // namespace covey::cli
