#pragma once

#include "base/environment.h"

namespace covey::gpu {

/// Chooses one of the `visible` GPUs by this worker's local rank, under any launcher.
int choose_gpu(int visible, const Environment& environment = get_variable);

}  // namespace covey::gpu
