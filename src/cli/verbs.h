#pragma once

#include <CLI/App.hpp>
#include <functional>

#include "cluster/launcher.h"

/// Each verb declares its arguments and returns what to do once they are parsed, which gives the exit status.
namespace covey::cli {

using Action = std::function<int()>;

/// `command` is the words after "--".
Action define_run(CLI::App& verb, std::vector<std::string> command);
Action define_train(CLI::App& verb);
Action define_plan(CLI::App& verb);
Action define_predict(CLI::App& verb);
Action define_bench(CLI::App& verb);
Action define_server(CLI::App& verb);
Action define_report(CLI::App& verb);
Action define_doctor(CLI::App& verb);

constexpr const char* kHostPythonHelp = "Use each host's own Python as it is, and build no environment";

/// Adds --env.
void add_variables_option(CLI::App& verb, std::map<std::string, std::string>& variables);

/// Adds --trace, and also --out if `for_own_loop` is set.
void add_record_options(CLI::App& verb, std::map<std::string, std::string>& variables, bool for_own_loop);

/// Adds -n, --hosts and the other options of every verb that starts workers.
void add_launch_options(CLI::App& verb, cluster::Launch& job);

/// Runs `job` under the launcher; or in this process if it names no workers, as one rank of any outer launcher's job.
int launch_or_become(cluster::Launch job);

/// The path of covey-trainer, which holds all that needs LibTorch.
std::string trainer_program();
bool has_trainer();

}  // namespace covey::cli
