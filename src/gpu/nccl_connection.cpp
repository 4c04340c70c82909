#include "gpu/nccl_connection.h"

#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "base/environment.h"
#include "base/text.h"
#include "gpu/launch_order.h"
#include "group/communicator.h"
#include "group/on_rank.h"

namespace covey::gpu {
namespace {

// NCCL also takes settings from these files, which a variable would override.
bool is_configured(const std::string& setting) {
  const std::string of_user =
      get_variable("NCCL_CONF_FILE").value_or(get_variable("HOME").value_or("") + "/.nccl.conf");
  for (const std::string& path : {of_user, std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(setting + "=")) return true;
    }
  }
  return get_variable(setting).has_value();
}

// Returns the address from which this host reaches `peer`, without sending anything.
std::optional<net::Address> own_address_towards(const std::string& peer) {
  const net::Address target = net::resolve(peer, 1).front();
  const net::Fd route(socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  net::Address own;
  if (connect(route.get(), target.raw(), target.length) != 0 || getsockname(route.get(), own.raw(), &own.length) != 0)
    return std::nullopt;
  // A peer on this host says nothing about the way to other hosts.
  return own.is_loopback() || own.host() == target.host() ? std::nullopt : std::optional(own);
}

// By itself NCCL takes the first interface that it finds, which may be a bridge or a VPN. It reads its choice from the
// environment alone, once in a process.
void choose_interfaces(const Communicator& communicator) {
  if (is_configured("NCCL_SOCKET_IFNAME")) return;
  std::set<std::string> peers;
  for (const int member : communicator.members()) peers.insert(communicator.engine().address_of(member));
  std::set<std::string> names;
  std::set<int> families;
  for (const std::string& peer : peers) {
    const auto own = own_address_towards(peer);
    if (const std::string name = own ? net::interface_with(own->host()) : ""; own && !name.empty()) {
      names.insert(name);
      families.insert(own->family());
    }
  }
  if (names.empty()) return;
  setenv("NCCL_SOCKET_IFNAME", cat("=", join(names, ",")).c_str(), 1);  // The sign asks for exactly these names.
  if (families == std::set{AF_INET6} && !is_configured("NCCL_SOCKET_FAMILY"))
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
}

class Attempt {
 public:
  Attempt(const Group& group, Gpu& gpu)
      : group_(group),
        gpu_(gpu),
        driver_(gpu.driver()),
        patience_(patience_of(group.communicator()->engine().settings())),
        deadline_(patience_),
        greetings_(gpu.allocate(2 * kCacheLine * group.size())) {}
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  // Freeing memory waits for NCCL's kernels, so they must be ended first.
  ~Attempt() {
    if (fabric_ != nullptr) driver_.abort(fabric_);
  }

  NcclConnection run() {
    FabricAddress address{};
    if (group_.rank() == 0) note(driver_.make_address(&address));
    if (!all_reach([] { return true; })) return {.failure = failure_};
    group_.broadcast(std::as_writable_bytes(std::span(address)));
    note(driver_.connect(address, group_.rank(), group_.size(), &fabric_));
    if (!all_reach([&] { return is_ready(); })) return {.failure = failure_};
    greet();
    if (!all_reach([&] { return is_ready(); })) return {.failure = failure_};
    const Gpu::Mark greeted = gpu_.mark(Gpu::side);
    if (!all_reach([&] { return is_ready() && gpu_.is_done(greeted); })) return {.failure = failure_};
    return {.fabric = std::exchange(fabric_, nullptr)};
  }

 private:
  // All ranks are here already, but NCCL takes many seconds to start on a host with many GPUs.
  static double patience_of(const net::ProgressEngine::Settings& settings) {
    constexpr double kTimeouts = 4;
    return std::min(settings.start_timeout, kTimeouts * settings.timeout);
  }

  // NCCL connects two ranks only when they first exchange.
  void greet() {
    std::vector<Transfer> transfers;
    for (int index = 0; index < 2 * group_.size(); ++index) {
      if (index / 2 != group_.rank())
        transfers.push_back({greetings_.get() + index * kCacheLine, kCacheLine, index / 2, index % 2 == 0});
    }
    LaunchOrder::of(driver_).follow_last(gpu_);
    note(driver_.exchange(fabric_, gpu_.stream(Gpu::side), transfers.data(), transfers.size()));
  }

  void note(Fault fault) {
    if (fault != nullptr && failure_.empty()) failure_ = fault;
  }

  bool is_ready() {
    bool ready = false;
    note(driver_.poll(fabric_, &ready));
    return ready;
  }

  // The ranks compare notes as they wait, since NCCL does not tell one rank of another's failure.
  bool all_reach(const std::function<bool()>& is_there) {
    for (double pause = 1e-4;; pause = std::min(2 * pause, 0.05)) {
      const bool has_arrived = failure_.empty() && is_there();
      if (!has_arrived && deadline_.passed()) note(cat("no answer came in ", patience_, " s").c_str());
      std::array least = {failure_.empty() ? group_.size() : group_.rank(), has_arrived ? 1 : 0};
      group_.all_reduce(least, Op::min);
      const auto [first_failed, have_all_arrived] = least;
      if (first_failed < group_.size()) {
        failure_ = on_rank(group_, first_failed, [&] {
          return cat("NCCL cannot connect on ", group_.communicator()->name(group_.rank()), ": ", failure_);
        });
        return false;
      }
      if (have_all_arrived != 0) return true;
      std::this_thread::sleep_for(Seconds(pause));
    }
  }

  const Group& group_;
  Gpu& gpu_;
  Driver& driver_;
  double patience_;
  Deadline deadline_;
  std::shared_ptr<std::byte> greetings_;
  void* fabric_ = nullptr;
  std::string failure_;
};

}  // namespace

NcclConnection connect_nccl(const Group& group, Gpu& gpu) {
  choose_interfaces(*group.communicator());
  return Attempt(group, gpu).run();
}

}  // namespace covey::gpu
