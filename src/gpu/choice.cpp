#include "gpu/choice.h"

#include "base/text.h"

namespace covey::gpu {

int choose_gpu(int visible, const Environment& environment) {
  // The innermost launcher comes first, as in discover().
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    const auto text = environment(name);
    if (!text) continue;
    const auto rank = parse_number<int>(*text);
    if (!rank || *rank < 0) fail(name, " is '", *text, "'; it must be a number from 0 up");
    return *rank % visible;
  }
  return 0;
}

}  // namespace covey::gpu
