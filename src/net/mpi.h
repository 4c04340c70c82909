#pragma once

#include "covey/rendezvous.h"
#include "net/link.h"

/// This is all that Covey uses of MPI. make_mpi_rendezvous() and open_mpi_links() initialise MPI if the program has
/// not, and are collective over MPI_COMM_WORLD.
namespace covey::net {

/// These two load the MPI library, which is slow.
bool has_mpi();
void require_mpi();

/// Rank 0 generates and distributes the job's key, unless `key` gives one.
std::shared_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size, std::string key);

/// Returns a function that makes the link to one peer.
std::function<std::unique_ptr<Link>(int peer)> open_mpi_links(int rank, int size);

}  // namespace covey::net
