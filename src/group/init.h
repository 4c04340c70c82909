#pragma once

#include "covey/group.h"

namespace covey {

/// Like init(), for the `options.rendezvous` of one generation. `while_connecting` is called during its waits.
Group connect_generation(const GroupOptions& options, std::uint32_t generation,
                         const std::function<void()>& while_connecting);

/// Makes a group of one process, with no servers.
Group connect_alone(GroupOptions options);

}  // namespace covey
