#pragma once

#include "cluster/launcher.h"

namespace covey::cluster {

/// Replaces this process with Open MPI's mpirun, running the job.
[[noreturn]] void become_mpirun(const Launch& job);

/// What mpirun starts for each rank: takes the rank's share of its host, as a shepherd would, and becomes `command`.
[[noreturn]] void become_mpi_rank(std::vector<std::string> command, bool pin);

}  // namespace covey::cluster
