#pragma once

#include <atomic>

#include "net/socket.h"

namespace covey::net {

/// Copies bytes both ways, until both connections have ended or `stopping` is set.
void relay(const Socket& one, const Socket& other, const std::atomic<bool>& stopping);

}  // namespace covey::net
