// Joins two new tap devices, and holds each packet for a while on its way: a stand-in for netem, which not every
// kernel has. Packets keep their order.
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <deque>
#include <random>
#include <tuple>

#include "base/log.h"
#include "base/time.h"

namespace {

using covey::Clock;

struct Packet {
  Clock::time_point due;
  std::string bytes;
};

int open_tap(std::string_view name) {
  ifreq request{};
  // Whole bursts of up to 64 KiB pass as one packet, which spares the cores that are being measured.
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) != 0 || ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    covey::fail_errno(covey::cat("cannot make the tap device ", name));
  }
  return tap;
}

[[noreturn]] void relay(const std::array<int, 2>& taps, double least_ms, double most_ms) {
  prctl(PR_SET_TIMERSLACK, 1000);
  std::mt19937 random(0);
  std::uniform_real_distribution milliseconds(least_ms, most_ms);
  std::array<std::deque<Packet>, 2> queues;
  std::vector<char> buffer(1 << 17);
  while (true) {
    auto next = Clock::now() + std::chrono::milliseconds(500);
    for (const int side : {0, 1}) {
      std::deque<Packet>& queue = queues[side];
      for (ssize_t length = 0; (length = read(taps[side], buffer.data(), buffer.size())) > 0;) {
        const auto delay = std::chrono::microseconds(std::llround(1e3 * milliseconds(random)));
        queue.push_back({Clock::now() + delay, {buffer.data(), static_cast<std::size_t>(length)}});
      }
      for (; !queue.empty() && queue.front().due <= Clock::now(); queue.pop_front()) {
        std::ignore = write(taps[1 - side], queue.front().bytes.data(), queue.front().bytes.size());
      }
      if (!queue.empty()) next = std::min(next, queue.front().due);
    }
    std::array waits = {pollfd{.fd = taps[0], .events = POLLIN}, pollfd{.fd = taps[1], .events = POLLIN}};
    const timespec timeout{.tv_nsec = std::max(0L, std::chrono::nanoseconds(next - Clock::now()).count())};
    ppoll(waits.data(), waits.size(), &timeout, nullptr);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 4) covey::fail("usage: bench-delay TAP TAP MS[+JITTER]");
    const auto words = covey::split(argv[3], '+');
    const double delay = std::stod(words[0]);
    const double jitter = words.size() > 1 ? std::stod(words[1]) : 0;
    relay({open_tap(argv[1]), open_tap(argv[2])}, delay - jitter, delay + jitter);
  } catch (const std::exception& error) {
    covey::log(error.what());
    return 1;
  }
}
