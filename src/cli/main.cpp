#include <CLI/CLI.hpp>
#include <iostream>
#include <map>
#include <set>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/doctor_probe.h"
#include "cluster/environment_builder.h"
#include "cluster/gateway_host.h"
#include "cluster/mpirun.h"
#include "cluster/shepherd.h"
#include "cluster/sync_host.h"

namespace {

// Shortens types in the help, such as "INT:INT in [1 - 4096]", to the part before the colon.
class PlainTypes final : public CLI::Formatter {
  std::string make_option_opts(const CLI::Option* option) const override {
    std::string text = Formatter::make_option_opts(option);
    const std::string type = option->get_type_name();
    const std::size_t at = text.find(type);
    return at == std::string::npos ? text : text.replace(at, type.size(), type.substr(0, type.find(':')));
  }
};

int run(int argc, char** argv) {
  using namespace covey;
  constexpr int kUsageStatus = 2;
  // The program's own arguments bypass the parser, which would interpret some of them, such as "[a,b]".
  char** const end = argv + argc;
  const bool takes_program = argc > 1 && std::set<std::string_view>{"run", "submit", "mpi-rank"}.contains(argv[1]);
  char** const dashes = takes_program ? std::find(argv, end, std::string_view("--")) : end;
  const std::vector<std::string> command(std::min(dashes + 1, end), end);
  CLI::App app("Covey trains a model across several processes and machines.", "covey");
  app.set_version_flag("--version", COVEY_VERSION);
  app.require_subcommand(1);
  app.formatter(std::make_shared<PlainTypes>());
  std::vector<std::string> verbs;
  std::map<const CLI::App*, cli::Action> actions;
  const auto add = [&](const char* name, const char* description, auto define) {
    CLI::App* verb = app.add_subcommand(name, description);
    actions[verb] = define(*verb);
    verbs.emplace_back(name);
    return verb;
  };
  add("train", "Train the model that a job file describes", cli::define_train);
  add("plan", "Show how a job would be divided, and whether more machines would help", cli::define_plan);
  add("predict", "Apply a trained model to a data file", cli::define_predict);
  add("run", "Start a program on several workers", [&](CLI::App& verb) { return cli::define_run(verb, command); });
  add("agent", "Add this host to a cluster, or start a new cluster", cli::define_agent);
  add("submit", "Ship a folder to a cluster and run a job in it",
      [&](CLI::App& verb) { return cli::define_submit(verb, command); });
  add("ps", "List a cluster's jobs", cli::define_ps);
  add("attach", "Show a job's output, past and live", cli::define_attach);
  add("stop", "End a job", cli::define_stop);
  add("resume", "Continue a job that was stopped or has failed", cli::define_resume);
  add("fetch", "Copy a job's results here", cli::define_fetch);
  add("rm", "Remove a job that has ended, with its output and results", cli::define_rm);
  add("nodes", "List a cluster's hosts", cli::define_nodes);
  add("dashboard", "Serve a live page of a cluster's hosts and jobs", cli::define_dashboard);
  add("load", "Load a data file into an Apache Ignite cache", cli::define_load);
  add("server", "Run a reduction server or parameter server for a job's workers", cli::define_server);
  add("report", "Write an HTML report on a run, and on what limits its speed", cli::define_report);
  add("doctor", "Check hosts and the links between them before a job", cli::define_doctor);
  add("bench", "Time Covey's collectives on these machines", cli::define_bench);
  const std::vector<std::string> public_verbs = verbs;
  add("shepherd", "Started by the launcher", [](CLI::App&) { return cluster::run_shepherd; })->group("");
  add("sync", "Started by the launcher", [](CLI::App&) { return cluster::run_sync_host; })->group("");
  add("gateway", "Started by the launcher", [](CLI::App&) { return cluster::run_gateway_host; })->group("");
  add("environment", "Started by the launcher", [](CLI::App&) { return cluster::run_environment_builder; })->group("");
  add("mpi-rank", "Started by mpirun", [&](CLI::App& verb) {
    const CLI::Option* no_pin = verb.add_flag("--no-pin");
    return [&command, no_pin]() -> int { cluster::become_mpi_rank(command, no_pin->count() == 0); };
  })->group("");
  add("examinee", "Started by the doctor", [](CLI::App&) {
    return [] { return cluster::run_doctor_probe(COVEY_VERSION); };
  })->group("");
  // This comes after the verbs, which would otherwise inherit it.
  if (!cli::has_trainer())
    app.footer(
        "train, plan, predict and load need the LibTorch build, which is not in the Python package; see docs/cpp.md.");
  if (argc == 1 || argv[1] == std::string_view("help")) {
    std::cout << app.help();
    return argc == 1 ? kUsageStatus : 0;
  }
  if (argv[1][0] != '-' && std::ranges::count(verbs, argv[1]) == 0) {
    log("unknown command '", argv[1], "'; ", suggest(argv[1], public_verbs));
    return kUsageStatus;
  }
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
