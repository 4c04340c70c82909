#pragma once

#include "base/environment.h"

namespace covey::gpu {

/// Which of the `visible` GPUs is this worker's, by its rank among its host's workers under any launcher.
int choose_gpu(int visible, const Environment& environment = get_variable);

}  // namespace covey::gpu
