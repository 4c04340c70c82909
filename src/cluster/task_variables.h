#pragma once

#include "cluster/client.h"

namespace covey::cluster {

/// Returns where other tasks reach this one, through its agent's gateway.
std::string gateway_endpoint_of(const Task& task);

/// Returns a task's TF_CONFIG, RANK and related variables. All tasks that start together must have their ports.
std::map<std::string, std::string> variables_of(const Job& job, const Task& task, const ClusterClient& client,
                                                const Node& node);

}  // namespace covey::cluster
