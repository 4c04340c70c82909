#pragma once

#include "covey/rendezvous.h"
#include "net/link.h"

/// What Covey takes from MPI. The last two start it if the program has not, and are collective over MPI_COMM_WORLD.
namespace covey::net {

/// Both load it, which is slow.
bool has_mpi();
void require_mpi();

/// Rank 0 hands a key out, unless `key` gives one.
std::shared_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size, std::string key);

/// The result makes the link to one peer.
std::function<std::unique_ptr<Link>(int peer)> open_mpi_links(int rank, int size);

}  // namespace covey::net
