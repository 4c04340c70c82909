#include <CLI/CLI.hpp>

#include "base/log.h"
#include "cli/script_check.h"
#include "cli/verbs.h"
#include "cluster/process.h"
#include "group/discovery.h"

namespace covey::cli {

void add_variables_option(CLI::App& verb, std::map<std::string, std::string>& variables) {
  verb.add_option_function<std::vector<std::string>>(
          "--env",
          [&variables](const std::vector<std::string>& settings) {
            for (const std::string& setting : settings) {
              const auto equals = setting.find('=');
              const std::string name = setting.substr(0, equals);
              variables[name] =
                  equals == std::string::npos ? get_variable(name).value_or("") : setting.substr(equals + 1);
            }
          },
          "Set a variable for every worker; NAME alone passes this shell's value on")
      ->type_name("NAME[=VALUE]")
      ->allow_extra_args(false);
}

void add_record_options(CLI::App& verb, std::map<std::string, std::string>& variables, bool for_own_loop) {
  if (for_own_loop) {
    verb.add_option_function<std::string>(
            "--out", [&variables](const std::string& folder) { variables["COVEY_OUT"] = folder; },
            "Record the run in this folder, for covey report and TensorBoard; sets COVEY_OUT")
        ->type_name("DIR");
  }
  verb.add_flag_callback(
      "--trace", [&variables] { variables["COVEY_TRACE"] = "1"; },
      "Write a timeline of all workers, for Perfetto; sets COVEY_TRACE");
}

void add_launch_options(CLI::App& verb, cluster::Launch& job) {
  constexpr int kMaxPort = 65535;
  constexpr double kMaxGrace = 86400;
  verb.add_option("-n,--workers", job.workers, "Total number of workers, over all hosts")
      ->check(CLI::Range(1, kMaxRanks));
  verb.add_option_function<std::string>(
          "--hosts", [&job](const std::string& list) { job.hosts = split(list, ','); },
          "Hosts to reach over ssh; NAME:COUNT sets a host's number of workers")
      ->type_name("A,B");
  verb.add_option("--servers", job.servers, "Servers to start, for strategies that use them")
      ->check(CLI::Range(0, kMaxRanks));
  verb.add_option_function<std::string>(
          "--server-hosts", [&job](const std::string& list) { job.server_hosts = split(list, ','); },
          "Hosts for the servers; by default the workers' hosts")
      ->type_name("A,B");
  verb.add_option("--min", job.min_workers,
                  "Keep training while at least this many workers are left, and replace failed ones")
      ->check(CLI::Range(1, kMaxRanks));
  verb.add_option("--restarts", job.restarts,
                  "With --min, the most restarts of each worker or server, or else of the whole job")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  verb.add_option("--sync", job.sync, "Copy this folder to every host, run in it, and fetch what the job writes")
      ->check(CLI::ExistingDirectory);
  verb.add_option("--port", job.port, "Port on which rank 0 waits for the others; by default any free one")
      ->check(CLI::Range(1, kMaxPort));
  verb.add_option_function<std::vector<std::string>>(
          "--announce",
          [&job](const std::vector<std::string>& settings) {
            for (const std::string& setting : settings) {
              const auto equals = setting.find('=');
              if (equals == std::string::npos) fail("--announce is '", setting, "'; it must be NAME=HOST[:PORT]");
              net::parse_endpoint(setting.substr(equals + 1), "--announce", 1);
              job.announced[setting.starts_with("localhost=") ? "" : setting.substr(0, equals)] =
                  setting.substr(equals + 1);
            }
          },
          "The HOST or HOST:PORT at which the others reach one of --hosts, as through a router")
      ->type_name("NAME=ADDRESS")
      ->allow_extra_args(false);
  add_variables_option(verb, job.variables);
  verb.add_option_function<std::string>(
          "--transport", [](const std::string& name) { setenv("COVEY_TRANSPORT", name.c_str(), 1); },
          "auto, tcp or mpi; sets COVEY_TRANSPORT")
      ->check(CLI::IsMember({"auto", "tcp", "mpi"}, CLI::ignore_case));
  verb.add_flag_callback("--tls", [] { setenv("COVEY_TLS", "1", 1); }, "Encrypt every connection; sets COVEY_TLS");
  verb.add_flag_callback("--no-pin", [&job] { job.pin = false; }, "Let every worker use every core and see every GPU");
  verb.add_option("--grace", job.grace, "Seconds that workers get to save and exit after SIGTERM")
      ->check(CLI::Range(0.0, kMaxGrace))
      ->capture_default_str();
}

int launch_or_become(cluster::Launch job) {
  const bool needs_launcher = job.workers > 0 || !job.hosts.empty() || !job.sync.empty() || !job.variables.empty() ||
                              job.servers > 0 || !job.server_hosts.empty();
  if (!needs_launcher) cluster::become(job.command);
  job.uses_host_python = true;  // Covey's own programs need no Python environment.
  job.prefixed = false;         // Only rank 0 prints, and errors name their rank.
  return cluster::launch(job);
}

Action define_run(CLI::App& verb, std::vector<std::string> command) {
  auto job = std::make_shared<cluster::Launch>();
  add_launch_options(verb, *job);
  add_record_options(verb, job->variables, true);
  verb.add_flag("--host-python", job->uses_host_python, kHostPythonHelp);
  job->command = std::move(command);
  verb.footer("The program and its arguments follow --, as in: covey run -n 2 -- python train.py");
  verb.allow_extras();
  return [job, &verb] {
    const std::string stray =
        verb.remaining_size() > 0 ? cat("'", verb.remaining().front(), "' is not an option of covey run; ") : "";
    if (job->command.empty()) fail(stray, "the program must follow --, as in: covey run -n 2 -- python train.py");
    if (!stray.empty()) fail(stray, "--help lists them");
    if (verb.count("--restarts") > 0 && job->min_workers == 0) log("--restarts has no effect without --min");
    if (job->workers > 1 || job->hosts.size() > 1) check_script(job->command, job->sync);
    return cluster::launch(*job);
  };
}

}  // namespace covey::cli
