#include "net/link_quality.h"

#include <array>

#include "base/elements.h"

namespace covey::net {
namespace {

constexpr std::size_t kRoundTrips = 9;
constexpr std::size_t kBlockBytes = 256 * kKiB;

}  // namespace

LinkQuality measure_link(const Socket& socket, Deadline deadline) {
  std::array<double, kRoundTrips> trips{};
  for (double& seconds : trips) {
    const auto began = Clock::now();
    socket.send_all("?", deadline);
    socket.receive_all(1, deadline);
    seconds = seconds_since(began);
  }
  std::ranges::sort(trips);
  const double trip = trips[kRoundTrips / 2];

  std::string block(kBlockBytes, '\0');
  const auto rate_during = [&](double seconds) {
    const auto began = Clock::now();
    double bytes = 0;
    for (const Deadline end(seconds); !end.passed();) {
      if (!socket.has_buffered() && !socket.wait_readable(end)) break;
      const auto received = socket.receive_some(block.data(), block.size());
      if (!received) throw ConnectionError("the connection was reset under load");
      bytes += static_cast<double>(*received);
    }
    return bytes / seconds_since(began);
  };
  socket.send_all("!", deadline);
  // TCP first opens its window, and uses up whatever burst a shaper allows.
  const double warm_up = std::clamp(12 * trip, 0.15, 2.0);
  rate_during(warm_up);
  return {rate_during(2 * warm_up), trip / 2};
}

void be_measured(const Socket& socket, Deadline deadline) {
  for (std::size_t trip = 0; trip < kRoundTrips; ++trip) socket.send_all(socket.receive_all(1, deadline), deadline);
  socket.receive_all(1, deadline);
  for (const std::string block(kBlockBytes, '.'); !deadline.passed();) socket.send_all(block, deadline);
  throw ConnectionError("the measurement never ended");
}

}  // namespace covey::net
