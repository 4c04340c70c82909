#include "gpu/gpu.h"

#include <dlfcn.h>

#include <mutex>
#include <thread>

#include "base/elements.h"
#include "base/environment.h"
#include "base/text.h"
#include "base/time.h"

namespace covey::gpu {
namespace {

// The process has one, as it has one cache in the framework.
class CacheEmptier {
 public:
  static CacheEmptier& get() {
    static auto* const emptier = new CacheEmptier;  // It must outlast a script's last steps, at exit.
    return *emptier;
  }

  void set(std::function<void()> action) {
    const std::scoped_lock lock(mutex_);
    action_ = std::move(action);
  }

  // Returns false if there is no framework to ask.
  bool run() {
    std::unique_lock lock(mutex_);
    const std::function<void()> action = action_;
    lock.unlock();
    if (action) action();
    return action != nullptr;
  }

 private:
  std::mutex mutex_;
  std::function<void()> action_;
};

}  // namespace

void when_out_of_memory(std::function<void()> empty_cache) { CacheEmptier::get().set(std::move(empty_cache)); }

void check(Fault fault) {
  if (fault != nullptr) fail("the GPU failed: ", fault);
}

void KernelJobs::add(KernelJob job, std::span<const Term> terms) {
  job.first_block = blocks_;
  job.first_term = terms_.size();
  job.terms = terms.size();
  blocks_ += ceil_div(job.count, kBlockElements);
  for (const Term& term : terms) terms_.push_back({term.values, term.weight * job.scale, term.form});
  jobs_.push_back(job);
}

void KernelJobs::add_update(KernelJob job, std::span<const Term> terms, const Rule& rule, std::int64_t step) {
  if (rule.maximize) job.scale = -job.scale;
  job.narrow = kernels::coefficients_of<float>(rule, step);
  job.wide = kernels::coefficients_of<double>(rule, step);
  add(job, terms);
}

void KernelJobs::clear() {
  jobs_.clear();
  terms_.clear();
  blocks_ = 0;
}

std::shared_ptr<Gpu> Gpu::open(const Device& device, std::function<void()> while_waiting) {
  const auto named = get_variable("COVEY_GPU_LIBRARY");
  const bool is_on_host = device.type == Device::Type::cpu;
  if (is_on_host && !named) return nullptr;
  void* const library = dlopen(named.value_or("libcovey_cuda.so").c_str(), RTLD_NOW | RTLD_LOCAL);
  void* const entry = library != nullptr ? dlsym(library, "covey_open_gpu") : nullptr;
  if (entry == nullptr) {
    fail("a model on a GPU needs Covey's CUDA library, which docs/gpus.md says how to build: ", dlerror());
  }
  Driver* driver = nullptr;
  check(reinterpret_cast<decltype(&covey_open_gpu)>(entry)(Driver::kVersion, is_on_host ? kHostModel : device.index,
                                                           &driver));
  return driver != nullptr ? std::make_shared<Gpu>(*driver, std::move(while_waiting)) : nullptr;
}

Gpu::Gpu(Driver& driver, std::function<void()> while_waiting)
    : driver_(driver),
      while_waiting_(std::move(while_waiting)),
      side_stream_(make_stream()),
      copying_stream_(make_stream()),
      streams_{nullptr, side_stream_.get()} {}

std::shared_ptr<void> Gpu::make_stream() const {
  void* stream = nullptr;
  check(driver_.make_stream(&stream));
  return {stream, [&driver = driver_](void* made) { driver.destroy_stream(made); }};
}

Identity Gpu::identity() const {
  Identity identity{};
  check(driver_.identify(&identity));
  return identity;
}

int Gpu::nccl_version() const {
  int version = 0;
  check(driver_.fabric_version(&version));
  return version;
}

std::shared_ptr<std::byte> Gpu::allocate(std::size_t bytes, Driver::Place place) const {
  void* memory = nullptr;
  const auto attempt = [&] { return driver_.allocate(place, std::max(bytes, kCacheLine), &memory); };
  Fault fault = attempt();
  if (fault != nullptr && place == Driver::Place::device && CacheEmptier::get().run()) fault = attempt();
  if (fault != nullptr)
    fail("cannot get ", bytes / kMiB, " MiB of ", place == Driver::Place::device ? "GPU" : "pinned",
         " memory: ", fault);
  return {static_cast<std::byte*>(memory),
          [&driver = driver_, place](std::byte* made) { driver.release(place, made); }};
}

std::shared_ptr<void> Gpu::pin(std::span<std::byte> memory) const {
  check(driver_.pin(memory.data(), std::max<std::size_t>(memory.size(), 1)));
  return {memory.data(), [&driver = driver_](void* pinned) { driver.unpin(pinned); }};
}

void Gpu::copy(Lane lane, void* to, const void* from, std::size_t bytes) const {
  if (bytes > 0) check(driver_.copy(streams_[lane], to, from, bytes));
}

void Gpu::copy_now(void* to, const void* from, std::size_t bytes, const Mark& after) const {
  if (bytes == 0) return;
  if (after) check(driver_.follow(copying_stream_.get(), after.get()));
  check(driver_.copy(copying_stream_.get(), to, from, bytes));
  check(driver_.synchronise(copying_stream_.get()));
}

void Gpu::launch(Lane lane, Kernel kernel, KernelJobs& jobs, Sums* sums, std::uint32_t* skip_flag) {
  if (jobs.blocks_ == 0) return jobs.clear();
  const auto of_jobs = std::as_bytes(std::span(jobs.jobs_));
  const auto of_terms = std::as_bytes(std::span(jobs.terms_));
  const std::size_t bytes = of_jobs.size() + of_terms.size();
  Tables& tables = tables_[lane];
  if (tables.used + bytes > tables.capacity) {
    finish(lane);
    tables.used = 0;
  }
  if (bytes > tables.capacity) {
    const std::size_t capacity = std::max(4 * kMiB, 16 * bytes);
    tables = {allocate(capacity, Driver::Place::pinned), allocate(capacity), capacity};
  }
  std::byte* const staged = tables.pinned.get() + tables.used;
  std::byte* const table = tables.on_device.get() + tables.used;
  tables.used += round_up(bytes, kCacheLine);
  std::ranges::copy(of_terms, std::ranges::copy(of_jobs, staged).out);
  copy(lane, table, staged, bytes);
  const bool has_doubles = std::ranges::count(jobs.jobs_, DType::float64, &KernelJob::dtype) > 0;
  check(
      driver_.launch(streams_[lane], {kernel, has_doubles, jobs.blocks_, static_cast<std::uint32_t>(jobs.jobs_.size()),
                                      reinterpret_cast<const KernelJob*>(table),
                                      reinterpret_cast<const Term*>(table + of_jobs.size()), sums, skip_flag}));
  jobs.clear();
}

Gpu::Mark Gpu::mark(Lane lane) const {
  void* event = nullptr;
  check(driver_.make_event(streams_[lane], &event));
  return {event, [&driver = driver_](void* made) { driver.destroy_event(made); }};
}

bool Gpu::is_done(const Mark& mark) const {
  bool done = false;
  check(driver_.query(mark.get(), &done));
  return done;
}

void Gpu::follow(Lane lane, const Mark& mark) const { check(driver_.follow(streams_[lane], mark.get())); }

// The GPU is idle until this notices, so a sleep is never more than a small part of the wait so far.
void Gpu::wait_until(const std::function<bool()>& done) const {
  constexpr double kYieldSeconds = 0.02;
  constexpr double kTickSeconds = 0.1;
  const auto began = Clock::now();
  for (Deadline tick(kTickSeconds); !done();) {
    seconds_since(began) < kYieldSeconds ? std::this_thread::yield()
                                         : std::this_thread::sleep_for(std::chrono::microseconds(50));
    if (!tick.passed()) continue;
    if (while_waiting_) while_waiting_();
    tick = Deadline(kTickSeconds);
  }
}

void Tally::start(Gpu::Lane lane, Kernel kernel, KernelJobs& jobs, std::uint32_t* skip_flag) {
  if (jobs.blocks_ > capacity_) {
    if (done_) gpu_.wait_for(done_);
    capacity_ = jobs.blocks_;
    sums_ = gpu_.allocate(capacity_ * sizeof(Sums), Driver::Place::pinned);
  }
  borders_.clear();
  for (const KernelJob& job : jobs.jobs_) borders_.push_back(job.first_block);
  borders_.push_back(jobs.blocks_);
  gpu_.launch(lane, kernel, jobs, reinterpret_cast<Sums*>(sums_.get()), skip_flag);
  done_ = gpu_.mark(lane);
}

std::vector<Sums> Tally::wait() const {
  gpu_.wait_for(done_);
  const auto* const by_block = reinterpret_cast<const Sums*>(sums_.get());
  std::vector<Sums> by_job(borders_.size() - 1);
  for (std::size_t job = 0; job < by_job.size(); ++job) {
    for (std::uint32_t block = borders_[job]; block < borders_[job + 1]; ++block) by_job[job].add(by_block[block]);
  }
  return by_job;
}

Sums Tally::wait_for_total() const {
  Sums all;
  for (const Sums& sums : wait()) all.add(sums);
  return all;
}

}  // namespace covey::gpu
