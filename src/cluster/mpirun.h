#pragma once

#include "cluster/launch.h"

namespace covey::cluster {

/// Replaces this process with Open MPI's mpirun, running the job.
[[noreturn]] void become_mpirun(const Launch& job);

/// mpirun starts this for each rank. It takes the rank's share of the host, and then executes `command`.
[[noreturn]] void become_mpi_rank(std::vector<std::string> command, bool pin);

}  // namespace covey::cluster
