#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>

#include "net/control.h"
#include "net/memory.h"

namespace covey::net {

/// One-sided access to memory: peers read it through the control thread, or map it if they are on the same host.
class Regions {
 public:
  /// Brings a range up to date before it is read, where the memory is only a copy. Any thread may call it.
  using Refresh = std::function<void(std::size_t offset, std::span<std::byte> range)>;

  /// Every wait calls `check(peer)`, which throws if that peer can no longer answer.
  Regions(Control& control, int rank, std::function<void(int)> check);

  /// Lets `readers`, this rank among them, read `memory` until each has released `id`.
  void expose(std::uint64_t id, std::shared_ptr<Memory> memory, const std::vector<int>& readers, Refresh refresh = {});
  void release(std::uint64_t id);
  void read(int peer, std::uint64_t id, std::size_t offset, std::span<std::byte> into);
  [[nodiscard]] bool may_be_read_by(int peer);
  /// Call before and after writing exposed memory, to order the writes with the control thread's reads.
  void synchronise() { const std::scoped_lock lock(mutex_); }

  /// Hands shared memory to a rank of this host, which attaches it under the same id.
  void offer(int peer, std::uint64_t id, const Memory& memory);
  std::shared_ptr<Memory> attach(int peer, std::uint64_t id, std::size_t bytes);

  void on_notice(int peer, Notice notice, std::string_view payload, Fd descriptor);

 private:
  struct Region {
    std::shared_ptr<Memory> memory;
    std::set<int> readers;
    Refresh refresh;
  };

  void answer(int peer, std::string_view request);
  void mark_released(int rank, std::uint64_t id);
  void wait(std::unique_lock<std::mutex>& lock, int peer, const std::function<bool()>& done);

  Control& control_;
  int rank_;
  std::function<void(int)> check_;
  std::mutex reading_;  // One read at a time, so an answer needs no number.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Region> regions_;
  std::map<std::pair<int, std::uint64_t>, Fd> offers_;
  std::map<int, std::string> answers_;
};

}  // namespace covey::net
