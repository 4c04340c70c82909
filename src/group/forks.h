#pragma once

#include "net/progress_engine.h"

namespace covey {

/// Throws in a forked child, whose connections are its parent's. A group of one still works there, unless the child's
/// environment makes it a rank of a larger job. `size` is that of the group in use.
void refuse_inherited_group(const net::ProgressEngine& engine, int size);

}  // namespace covey
