#pragma once

#include "net/socket.h"

/// Measures the bandwidth and latency of one connection, in one direction.
namespace covey::net {

struct LinkQuality {
  double rate = 0;   ///< Bytes a second, towards the end that measures.
  double delay = 0;  ///< Seconds: half of a round trip.
};

/// Takes about half a second. Nothing is read afterwards, so the caller must close the socket.
LinkQuality measure_link(const Socket& socket, Deadline deadline);
/// Serves the peer's measure_link(). It ends by throwing ConnectionError when the peer closes the connection.
[[noreturn]] void be_measured(const Socket& socket, Deadline deadline);

}  // namespace covey::net
