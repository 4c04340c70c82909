#pragma once

#include "net/socket.h"

/// Measures one connection, one way.
namespace covey::net {

struct LinkQuality {
  double rate = 0;   ///< Bytes a second, towards the end that measures.
  double delay = 0;  ///< Seconds: half of a round trip.
};

/// It takes about half a second. Nothing is read afterwards, so the caller closes the socket.
LinkQuality measure_link(const Socket& socket, Deadline deadline);
/// The other end of that. It throws ConnectionError when that end has had enough.
[[noreturn]] void be_measured(const Socket& socket, Deadline deadline);

}  // namespace covey::net
