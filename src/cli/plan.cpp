#include <CLI/CLI.hpp>

#include "base/text.h"
#include "cli/verbs.h"
#include "cluster/process.h"

namespace covey::cli {

Action define_plan(CLI::App& verb) {
  struct Arguments {
    std::string job;
    int workers = 2;
    std::string link = "1gbit";
    double delay = 0.1;
    std::string strategy;
    std::vector<std::string> settings;
    bool json = false;
  };
  auto arguments = std::make_shared<Arguments>();
  verb.add_option("job", arguments->job, "The job file")->required()->check(CLI::ExistingFile);
  verb.add_option("-n,--workers", arguments->workers, "Number of machines like this one to plan for")
      ->check(CLI::Range(1, 4096))
      ->capture_default_str();
  verb.add_option("--link", arguments->link, "Bandwidth of each machine's link")
      ->type_name("RATE")
      ->capture_default_str();
  verb.add_option("--delay", arguments->delay, "One-way latency between machines, in milliseconds")
      ->check(CLI::Range(0.0, 1e4))
      ->capture_default_str();
  verb.add_option("--strategy", arguments->strategy, "Overrides train.strategy");
  verb.add_option("--set", arguments->settings, "Overrides a key of the job file")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  verb.add_flag("--json", arguments->json, "One JSON object, in place of the table");
  return [arguments]() -> int {
    std::vector<std::string> command = {trainer_program(),
                                        "plan",
                                        arguments->job,
                                        cat(arguments->workers),
                                        arguments->link,
                                        cat(arguments->delay),
                                        arguments->json ? "json" : "table"};
    command.insert(command.end(), arguments->settings.begin(), arguments->settings.end());
    if (!arguments->strategy.empty()) command.push_back("train.strategy=" + arguments->strategy);
    cluster::become(command);
  };
}

}  // namespace covey::cli
