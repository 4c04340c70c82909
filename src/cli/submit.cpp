#include <CLI/CLI.hpp>
#include <iostream>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cli/script_check.h"
#include "cluster/process.h"
#include "cluster/recipe.h"
#include "cluster/shared_settings.h"
#include "group/discovery.h"
#include "store/cache.h"

namespace covey::cli {
namespace {

namespace fs = std::filesystem;

struct Arguments {
  cluster::Request request;
  std::string source;
  std::vector<std::string> settings;
  std::string strategy;
  bool attach = false;
  bool uses_host_python = false;
};

void add_options(CLI::App& verb, Arguments& arguments) {
  constexpr double kMaxGrace = 86400;
  constexpr int kMaxCount = 1'000'000;
  cluster::Request& request = arguments.request;
  verb.add_option("source", arguments.source, "The folder to ship; or a job file, whose folder is shipped")
      ->required()
      ->check(CLI::ExistingPath);
  verb.add_option("--name", request.name, "Name of the job; by default that of the folder or the job file");
  CLI::Option* workers = verb.add_option("-n,--workers", request.workers,
                                         "Number of workers, the chief included; by default one on each node")
                             ->check(CLI::Range(1, kMaxRanks));
  CLI::Option* least = verb.add_option("--min", request.min_workers,
                                       "Start once this many workers fit, and keep training while this many are left")
                           ->check(CLI::Range(1, kMaxRanks));
  verb.add_option("--cache", request.cache, "Put a worker beside each Ignite node, to read its part of this cache")
      ->excludes(workers, least);
  CLI::Option* servers =
      verb.add_option("--servers", request.servers, "Servers to start, as ps tasks")->check(CLI::Range(0, kMaxRanks));
  verb.add_flag("--own-servers", request.own_servers, "The ps tasks run the command, in place of covey server")
      ->needs(servers);
  verb.add_flag("--evaluator", request.evaluator, "Run the command once more, as the evaluator");
  verb.add_option("--cores", request.each.cores,
                  "Cores for each worker; by default each reserves one, and the job's workers share their node's cores")
      ->check(CLI::Range(1, kMaxCount));
  verb.add_option("--memory", request.each.memory_mib, "MiB for each worker")->check(CLI::NonNegativeNumber);
  verb.add_option("--gpus", request.each.gpus, "GPUs for each worker")->check(CLI::Range(0, kMaxRanks));
  verb.add_flag_callback(
      "--no-pin", [&request] { request.variables[cluster::kNoPinVariable] = "1"; },
      "Let each worker see all of the job's GPUs on its node, for a script that picks cuda:LOCAL_RANK");
  verb.add_option("--restarts", request.restarts, "Most times that a failed task is restarted")
      ->check(CLI::Range(0, kMaxCount))
      ->capture_default_str();
  verb.add_option("--grace", request.grace, "Seconds that workers get to save and exit after SIGTERM")
      ->check(CLI::Range(0.0, kMaxGrace))
      ->capture_default_str();
  add_variables_option(verb, request.variables);
  add_record_options(verb, request.variables, true);
  verb.add_option("--exclude", request.excluded,
                  "Leave out files and folders that match, in addition to .git, .venv and __pycache__")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  verb.add_option("--strategy", arguments.strategy, "Overrides a job file's train.strategy");
  verb.add_option("--set", arguments.settings, "Overrides a key of a job file")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  verb.add_flag("--host-python", arguments.uses_host_python, kHostPythonHelp);
  verb.add_flag("--attach", arguments.attach, "Follow the job's output, and exit with its status");
  verb.footer("Examples: covey submit . -n 4 -- python train.py, or: covey submit job.toml");
  verb.allow_extras();
}

// Checks the job file before anything is shipped. A host with only the Python package leaves the check to the nodes.
void check_job_file(const Arguments& arguments) {
  bool is_good = fs::path(arguments.source).extension() != ".py";
  if (is_good && has_trainer()) {
    std::vector<std::string> words = {trainer_program(), "check", arguments.source};
    words.insert(words.end(), arguments.settings.begin(), arguments.settings.end());
    if (!arguments.strategy.empty()) words.push_back("train.strategy=" + arguments.strategy);
    is_good = cluster::wait_for_exit(cluster::spawn({.arguments = words})) == 0;
  }
  if (!is_good)
    fail(arguments.source, " is not a valid job file; a program is submitted as in: covey submit . -- python train.py");
}

// Fills in the rest of `request` from the arguments, and returns the folder to ship.
fs::path complete(cluster::Request& request, const Arguments& arguments) {
  fs::path source = fs::canonical(arguments.source);
  const bool is_job_file = !fs::is_directory(source);
  if (is_job_file != request.command.empty()) {
    fail(is_job_file ? "a command needs a folder to run in" : "the program must follow --",
         ", as in: covey submit . -- python train.py");
  }
  if (!is_job_file && (!arguments.settings.empty() || !arguments.strategy.empty()))
    fail("--set and --strategy are for job files");
  if (is_job_file && request.variables.contains("COVEY_OUT"))
    fail("--out is for commands; a job file's run goes to runs/NAME");
  if (request.workers > 0 && request.min_workers > request.workers)
    fail("--min is ", request.min_workers, ", but the job has ", request.workers, " workers");
  if (request.name.empty()) request.name = is_job_file ? source.stem() : source.filename();
  request.excluded.insert(request.excluded.end(), {".git", ".venv", "__pycache__"});
  check_script(request.command, source);
  if (!is_job_file && !arguments.uses_host_python)
    request.recipe = cluster::Recipe::write_for(request.command, source, cluster::Recipe::Launcher::submit);
  if (!is_job_file) return source;
  check_job_file(arguments);
  request.excluded.emplace_back("runs");  // A run that was found there would be taken for this job's own.
  request.command = {"covey", "train", "./" + source.filename().string()};
  for (const std::string& setting : arguments.settings)
    request.command.insert(request.command.end(), {"--set", setting});
  if (!arguments.strategy.empty()) request.command.insert(request.command.end(), {"--strategy", arguments.strategy});
  return source.parent_path();
}

void mention_unfinished_job(const cluster::ClusterClient& client, const std::string& name) {
  const std::vector<cluster::Job> ended = client.jobs(store::Table::history);
  const auto last =
      std::find_if(ended.rbegin(), ended.rend(), [&](const auto& job) { return job.request.name == name; });
  if (last != ended.rend() && last->keeps_folder && !last->checkpoints.empty())
    log("this job starts afresh; `covey resume ", last->id, "` would continue the one that has ", last->condition());
}

}  // namespace

int after_submitting(const cluster::ClusterClient& client, const std::string& id, bool attach) {
  std::cout << id << "\n" << std::flush;
  if (attach) return follow(client, id);
  log("`covey attach ", id, "` shows its output, and `covey fetch ", id, "` gets its results");
  return 0;
}

Action define_submit(CLI::App& verb, std::vector<std::string> command) {
  auto arguments = std::make_shared<Arguments>();
  arguments->request.command = std::move(command);
  add_options(verb, *arguments);
  return with_cluster(verb, [arguments, &verb](const cluster::ClusterClient& client) {
    if (verb.remaining_size() > 0)
      fail("'", verb.remaining().front(),
           "' is not an option of covey submit; --help lists them, and a program must follow --");
    cluster::Request request = arguments->request;
    const fs::path folder = complete(request, *arguments);
    request.variables.merge(cluster::settings_of(cluster::Scope::job));
    if (!request.cache.empty()) store::ignite::Cache(request.cache, store::Url::parse(client.url())).holders();
    mention_unfinished_job(client, request.name);
    return after_submitting(client, client.submit(folder, std::move(request)), arguments->attach);
  });
}

}  // namespace covey::cli
