#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "gpu/driver.h"

namespace covey::gpu {

/// The jobs of one kernel launch.
class KernelJobs {
 public:
  /// Empty jobs take no block. `job.scale` goes into the weights of the terms, as the CPU's kernels have it.
  void add(KernelJob job, std::span<const Term> terms);
  void add(const KernelJob& job, std::initializer_list<Term> terms) { add(job, std::span(terms)); }
  void add_update(KernelJob job, std::span<const Term> terms, const Rule& rule, std::int64_t step);
  void clear();

 private:
  friend class Gpu;
  friend class Tally;

  std::vector<KernelJob> jobs_;
  std::vector<Term> terms_;
  std::uint32_t blocks_ = 0;
};

/// One optimizer's use of a GPU. Nothing here waits for the whole device.
class Gpu {
 public:
  /// A lane is a stream: `caller` is the framework's, and `side` is the one that Covey works on.
  enum Lane : std::uint8_t { caller, side };
  /// A CUDA event, which is done when all the work that was queued on its lane before it is done.
  using Mark = std::shared_ptr<void>;

  /// Returns null for a model on the CPU. `while_waiting` is called during long waits, and throws to end one.
  static std::shared_ptr<Gpu> open(const Device& device, std::function<void()> while_waiting);
  Gpu(Driver& driver, std::function<void()> while_waiting);

  [[nodiscard]] Driver& driver() const { return driver_; }
  [[nodiscard]] Identity identity() const;
  [[nodiscard]] int nccl_version() const;
  void use_stream(void* stream) { streams_[caller] = stream; }
  [[nodiscard]] void* stream(Lane lane) const { return streams_[lane]; }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes,
                                                    Driver::Place place = Driver::Place::device) const;
  /// While the result lives, copies to and from that memory run in the background.
  [[nodiscard]] std::shared_ptr<void> pin(std::span<std::byte> memory) const;

  void copy(Lane lane, void* to, const void* from, std::size_t bytes) const;
  /// Clears `jobs`.
  void launch(Lane lane, Kernel kernel, KernelJobs& jobs, Sums* sums = nullptr, std::uint32_t* skip_flag = nullptr);
  /// Any thread may call this one. It waits for `after`, which may be null, and for nothing else.
  void copy_now(void* to, const void* from, std::size_t bytes, const Mark& after = {}) const;

  [[nodiscard]] Mark mark(Lane lane) const;
  [[nodiscard]] bool is_done(const Mark& mark) const;
  /// Makes later work on `lane` wait for all work that is queued on the other lane so far.
  void follow_other(Lane lane) const { follow(lane, mark(lane == side ? caller : side)); }
  void follow(Lane lane, const Mark& mark) const;
  void wait_for(const Mark& mark) const {
    wait_until([&] { return is_done(mark); });
  }
  void finish(Lane lane) const { wait_for(mark(lane)); }
  void wait_until(const std::function<bool()>& done) const;

 private:
  // Tables lie one after the other until the room is full, since earlier launches may still be reading theirs.
  struct Tables {
    std::shared_ptr<std::byte> pinned;
    std::shared_ptr<std::byte> on_device;
    std::size_t capacity = 0;
    std::size_t used = 0;
  };

  [[nodiscard]] std::shared_ptr<void> make_stream() const;

  Driver& driver_;
  std::function<void()> while_waiting_;
  std::shared_ptr<void> side_stream_;
  std::shared_ptr<void> copying_stream_;
  std::array<void*, 2> streams_{};
  std::array<Tables, 2> tables_;
};

/// Runs the reduction kernels, and reads their results later.
class Tally {
 public:
  explicit Tally(Gpu& gpu) : gpu_(gpu) {}

  void start(Gpu::Lane lane, Kernel kernel, KernelJobs& jobs, std::uint32_t* skip_flag = nullptr);
  /// Waits for the last start(), and returns each job's sums.
  [[nodiscard]] std::vector<Sums> wait() const;
  [[nodiscard]] Sums wait_for_total() const;
  Sums total(Gpu::Lane lane, Kernel kernel, KernelJobs& jobs) { return start(lane, kernel, jobs), wait_for_total(); }

 private:
  Gpu& gpu_;
  std::shared_ptr<std::byte> sums_;
  std::size_t capacity_ = 0;
  std::vector<std::uint32_t> borders_;
  Gpu::Mark done_;
};

/// A framework keeps the memory that it has freed. When an allocation fails, `empty_cache` is called on that thread,
/// and the allocation is tried once more.
void when_out_of_memory(std::function<void()> empty_cache);

/// Throws an Error unless `fault` is null.
void check(Fault fault);

}  // namespace covey::gpu
