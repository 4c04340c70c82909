#pragma once

#include <map>
#include <string>

namespace covey::cluster {

/// Gives the worker that this process is about to start its share of the host: adds its threads and its GPU to its
/// `variables`, and with `pin` keeps this process to its cores.
void take_share_of_host(int local_rank, int local_size, bool pin, std::map<std::string, std::string>& variables);

}  // namespace covey::cluster
