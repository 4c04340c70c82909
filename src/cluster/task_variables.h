#pragma once

#include "cluster/client.h"

namespace covey::cluster {

/// TF_CONFIG, the RANK family and Covey's own, once the tasks that start together all have their ports.
std::map<std::string, std::string> variables_of(const Job& job, const Task& task, const ClusterClient& client,
                                                const Node& node);

}  // namespace covey::cluster
