#include "base/text.h"
#include "net/mpi.h"

namespace covey::net {
namespace {

[[noreturn]] void refuse() { fail("this Covey was built without MPI; build it with -DCOVEY_MPI=ON"); }

}  // namespace

bool has_mpi() { return false; }

// NOLINTNEXTLINE(performance-unnecessary-value-param): mpi.cpp keeps it.
std::shared_ptr<Rendezvous> make_mpi_rendezvous(int /*rank*/, int /*size*/, std::string /*key*/) { refuse(); }

std::function<std::unique_ptr<Link>(int)> open_mpi_links(int /*rank*/, int /*size*/) { refuse(); }

}  // namespace covey::net
