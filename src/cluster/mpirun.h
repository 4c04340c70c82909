#pragma once

#include "cluster/launcher.h"

namespace covey::cluster {

/// The words that have Open MPI's mpirun start the job, as the MPI transport needs.
std::vector<std::string> under_mpirun(const Launch& job);

}  // namespace covey::cluster
