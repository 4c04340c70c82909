#pragma once

#include <nlohmann/json_fwd.hpp>

#include "cli/verbs.h"
#include "cluster/client.h"

/// The verbs of a standing cluster.
namespace covey::cli {

Action define_agent(CLI::App& verb);
/// `command` is the words after "--".
Action define_submit(CLI::App& verb, std::vector<std::string> command);
Action define_ps(CLI::App& verb);
Action define_attach(CLI::App& verb);
Action define_stop(CLI::App& verb);
Action define_nodes(CLI::App& verb);
Action define_fetch(CLI::App& verb);
Action define_rm(CLI::App& verb);
Action define_load(CLI::App& verb);
Action define_resume(CLI::App& verb);
Action define_dashboard(CLI::App& verb);

void add_cluster_option(CLI::App& verb, std::string& url);
/// Adds --cluster, and gives `action` a client whose key is that cluster's.
Action with_cluster(CLI::App& verb, std::function<int(const cluster::ClusterClient&)> action);
/// Also adds the argument that names a job.
Action with_job(CLI::App& verb, std::function<int(const cluster::ClusterClient&, const cluster::Job&)> action);

/// Shows the job's output from its start until it ends, and returns its status.
int follow(const cluster::ClusterClient& client, const std::string& id);

/// Prints a new job's id, and with `attach` follows it. Returns the command's status.
int after_submitting(const cluster::ClusterClient& client, const std::string& id, bool attach);

/// Objects with the same keys: as one line of JSON each, or as a table of those `columns`.
void print_listing(const nlohmann::ordered_json& rows, const std::vector<std::string>& columns, bool as_json);

}  // namespace covey::cli
