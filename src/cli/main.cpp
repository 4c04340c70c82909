#include <CLI/CLI.hpp>
#include <map>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/examinee.h"
#include "cluster/shepherd.h"

namespace {

int run(int argc, char** argv) {
  using namespace covey;
  constexpr int kUsageStatus = 2;
  // A program's own words never pass through the parser, which would give a meaning to some, such as "[a,b]".
  char** const end = argv + argc;
  const bool takes_program = argc > 1 && (argv[1] == std::string_view("run") || argv[1] == std::string_view("submit"));
  char** const dashes = takes_program ? std::find(argv, end, std::string_view("--")) : end;
  const std::vector<std::string> command(std::min(dashes + 1, end), end);
  CLI::App app("Covey trains a model faster on every machine you add.", "covey");
  app.set_version_flag("--version", COVEY_VERSION);
  app.require_subcommand(1);
  std::map<const CLI::App*, cli::Action> actions;
  const auto add = [&](const char* name, const char* description, auto define) {
    CLI::App* verb = app.add_subcommand(name, description);
    actions[verb] = define(*verb);
    return verb;
  };
  add("train", "Train the model that a job file describes", cli::define_train);
  add("plan", "Show how a job would be divided, and whether more machines would help", cli::define_plan);
  add("predict", "Apply a trained model to a data file", cli::define_predict);
  add("run", "Start a program on several workers", [&](CLI::App& verb) { return cli::define_run(verb, command); });
  add("agent", "Offer this host to a cluster, or begin one", cli::define_agent);
  add("submit", "Ship a folder to a cluster and run a job in it",
      [&](CLI::App& verb) { return cli::define_submit(verb, command); });
  add("ps", "List a cluster's jobs", cli::define_ps);
  add("attach", "Show a job's output, past and live", cli::define_attach);
  add("stop", "End a job", cli::define_stop);
  add("fetch", "Copy a job's results here", cli::define_fetch);
  add("rm", "Remove a job that has ended, with its output and results", cli::define_rm);
  add("nodes", "List a cluster's hosts", cli::define_nodes);
  add("load", "Put a data file into a cache of Ignite", cli::define_load);
  add("server", "Be a reduction or parameter server for a job's workers", cli::define_server);
  add("report", "Write a page on how a run went, and what limits it", cli::define_report);
  add("doctor", "Check hosts and the links between them before a job", cli::define_doctor);
  add("bench", "Time Covey's collectives on these machines", cli::define_bench);
  add("shepherd", "Started by the launcher", [](CLI::App&) { return cluster::run_shepherd; })->group("");
  add("examinee", "Started by the doctor", [](CLI::App&) {
    return [] { return cluster::run_examinee(COVEY_VERSION); };
  })->group("");
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  return actions.at(app.get_subcommands().front())();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return run(argc, argv);
  } catch (const std::exception& error) {
    covey::log(error.what());
    return 1;
  }
}
