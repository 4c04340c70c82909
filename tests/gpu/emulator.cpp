// Stands in for libcovey_cuda.so where there is no GPU, and takes a model in the host's memory to be on one.
//
// Each stream is a thread that is always somewhat late, so a missing event shows as a wrong result. Kernels run the
// real threads' code. Sends and receives meet in files, and wait for each other as NCCL's do.
//
// EMULATED_GPUS lists each rank's GPU, or - for none; by default each has its own. With EMULATED_STALL=N, nothing moves
// from the Nth exchange on. These concern one rank alone:
//   EMULATED_NCCL=VERSION
//   EMULATED_MEMORY=MIB is the size of the GPU.
//   EMULATED_FAULT=address, connect or exchange makes that call of NCCL's fail; with `silence` it never connects.
//   EMULATED_INTERFACE=NAME is the only one that leads to the other ranks.
//   EMULATED_LATE_FABRIC=N delays each launch on the Nth fabric, from 0.
//
// As NCCL may, a GPU runs the exchanges of all its fabrics one at a time, in the order of their launches.
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <thread>

#include "base/environment.h"

#include "base/text.h"
#include "gpu/driver.h"
#include "gpu/threads.h"

namespace covey::gpu {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Event = std::shared_ptr<std::atomic<bool>>;

int setting(const char* name, int otherwise) {
  return parse_number<int>(get_variable(name).value_or("")).value_or(otherwise);
}

bool has_fault(const char* kind) { return get_variable("EMULATED_FAULT") == kind; }

std::atomic<std::size_t> bytes_allocated = 0;  // Since the start.
std::atomic<std::size_t> bytes_in_use = 0;
std::atomic<std::size_t> bytes_in_cache = 0;

void wait_for(const Event& event) { event->wait(false); }

class Stream {
 public:
  Stream() : thread_([this] { run(); }) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    add({});
    thread_.join();
  }

  void add(std::function<void()> work) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back(std::move(work));
    changed_.notify_one();
  }

 private:
  void run() {
    for (std::unique_lock lock(mutex_);; lock.lock()) {
      const bool was_idle = queue_.empty();
      changed_.wait(lock, [&] { return !queue_.empty(); });
      const auto work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      if (!work) return;
      if (was_idle) std::this_thread::sleep_for(500us);
      work();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> queue_;
  std::thread thread_;
};

struct Fabric {
  void run(const std::vector<Transfer>& transfers) {
    while (!is_aborted && ++exchanges >= stalls_at) std::this_thread::sleep_for(10ms);
    std::vector<fs::path> files;
    for (const auto& [data, bytes, peer, sends] : transfers) {
      const std::string name = sends ? cat(rank, "-", peer) : cat(peer, "-", rank);
      files.push_back(cat(prefix, "-", name, "-", counts[name]++));
      if (!sends) continue;
      std::ofstream(cat(files.back().string(), ".draft"), std::ios::binary)
          .write(reinterpret_cast<const char*>(data), bytes);
      fs::rename(cat(files.back().string(), ".draft"), files.back());
    }
    for (const bool sends : {false, true}) {
      for (std::size_t index = 0; index < files.size(); ++index) {
        if (transfers[index].sends == sends) finish(transfers[index], files[index]);
      }
    }
  }

  void finish(const Transfer& transfer, const fs::path& file) {
    while (!is_aborted && fs::exists(file) == transfer.sends) std::this_thread::sleep_for(200us);
    if (!is_aborted && !transfer.sends) {
      std::error_code gone;
      if (fs::file_size(file, gone) != transfer.bytes) fault = "a send and its receive differ in length";
      std::ifstream(file, std::ios::binary).read(reinterpret_cast<char*>(transfer.data), transfer.bytes);
    }
    fs::remove(file);
  }

  std::string prefix;
  int rank = 0;
  bool is_late = false;
  int stalls_at = setting("EMULATED_STALL", 1 << 30);
  int exchanges = 0;
  std::map<std::string, int> counts;
  std::atomic<bool> is_aborted = false;
  std::atomic<Fault> fault = nullptr;
};

void run_block(const Launch& launch, std::uint32_t block) {
  using namespace threads;
  if (launch.kernel == Kernel::update && is_skipped(launch)) return;
  const Task task(launch, block);
  if (launch.kernel == Kernel::encode && task.job->form == Compression::int8) {
    for (std::uint64_t run = task.begin; run < task.end; run += kRun) {
      std::uint32_t largest = 0;
      for (unsigned lane = 0; lane < kWarp; ++lane) largest = std::max(largest, largest_of_run(task, run, lane));
      for (unsigned lane = 0; lane < kWarp; ++lane) encode_run(task, run, lane, largest);
    }
    return;
  }
  Sums sums;
  for (unsigned thread = 0; thread < kBlockThreads; ++thread) {
    if (launch.kernel == Kernel::update) update_floats(task, thread);
    if (launch.kernel == Kernel::update && launch.has_doubles) update_doubles(task, thread);
    if (launch.kernel == Kernel::combine) combine(task, thread);
    if (launch.kernel == Kernel::encode) encode_bfloat16(task, thread);
    if (launch.kernel > Kernel::encode) sums.add(add_up(launch.kernel, task, thread));
  }
  if (launch.kernel > Kernel::encode) hand_in(launch, block, sums);
}

class Emulator final : public Driver {
 public:
  explicit Emulator(std::string name) : name_(std::move(name)) {}

  Fault identify(Identity* identity) override { return name_.copy(identity->data(), identity->size()), nullptr; }

  Fault allocate(Place place, std::size_t bytes, void** memory) override {
    if (place == Place::device) {
      if (bytes_in_use + bytes_in_cache + bytes > capacity_) return "out of memory";
      bytes_in_use += bytes;
      bytes_allocated += bytes;
    }
    *memory = std::memset(operator new(bytes, kAlignment), 0, bytes);
    const std::scoped_lock lock(mutex_);
    allocations_[static_cast<std::byte*>(*memory)] = bytes;
    return nullptr;
  }

  void release(Place place, void* memory) override {
    wait_for_all();
    const std::scoped_lock lock(mutex_);
    if (place == Place::device) bytes_in_use -= allocations_.at(static_cast<std::byte*>(memory));
    allocations_.erase(static_cast<std::byte*>(memory));
    operator delete(memory, kAlignment);
  }

  Fault pin(void* /*memory*/, std::size_t /*bytes*/) override { return nullptr; }
  void unpin(void* /*memory*/) override { wait_for_all(); }

  Fault make_stream(void** stream) override { return *stream = new Stream, nullptr; }
  void destroy_stream(void* stream) override {
    if (getpid() == pid_) delete static_cast<Stream*>(stream);
  }
  Fault synchronise(void* stream) override { return wait_for(record(stream)), nullptr; }

  Fault copy(void* stream, void* to, const void* from, std::size_t bytes) override {
    return queue(stream, [=] { std::memcpy(to, from, bytes); });
  }

  Fault launch(void* stream, const Launch& launch) override {
    return queue(stream, [=, this] {
      check_reach(launch);
      for (std::uint32_t block = 0; block < launch.blocks && fault_ == nullptr; ++block) run_block(launch, block);
    });
  }

  Fault make_event(void* stream, void** event) override { return *event = new Event(record(stream)), nullptr; }
  void destroy_event(void* event) override { delete static_cast<Event*>(event); }
  Fault follow(void* stream, void* event) override {
    return queue(stream, [awaited = *static_cast<Event*>(event)] { wait_for(awaited); });
  }
  Fault query(void* event, bool* done) override { return *done = **static_cast<Event*>(event), fault_.load(); }

  Fault make_address(FabricAddress* address) override {
    if (has_fault("address")) return "no interface was found";
    const std::string prefix = fs::temp_directory_path() / cat("covey-emulated-", getpid(), "-", fabrics_++);
    return prefix.copy(address->data(), address->size() - 1), nullptr;
  }
  Fault connect(const FabricAddress& address, int rank, int /*size*/, void** fabric) override {
    const auto interface = get_variable("EMULATED_INTERFACE");
    if (interface && get_variable("NCCL_SOCKET_IFNAME") != "=" + *interface) return "there is no route to the peer";
    if (has_fault("connect")) return "the connection was refused";
    return *fabric = new Fabric{address.data(), rank, connections_++ == setting("EMULATED_LATE_FABRIC", -1)}, nullptr;
  }
  Fault exchange(void* fabric, void* stream, const Transfer* transfers, std::size_t count) override {
    if (has_fault("exchange")) return "the peer was not reached";
    for (const Transfer& transfer : std::span(transfers, count)) require(transfer.data, transfer.bytes);
    auto* const own = static_cast<Fabric*>(fabric);
    if (own->is_late) std::this_thread::sleep_for(50ms);
    const std::scoped_lock lock(launching_);
    const Fault fault = queue(stream, [own, earlier = last_exchange_, all = std::vector(transfers, transfers + count)] {
      while (earlier && !*earlier && !own->is_aborted) std::this_thread::sleep_for(200us);
      own->run(all);
    });
    last_exchange_ = record(stream);
    return fault;
  }
  Fault poll(void* fabric, bool* ready) override {
    return *ready = !is_silent_, static_cast<Fabric*>(fabric)->fault.load();
  }
  Fault fabric_version(int* version) override { return *version = setting("EMULATED_NCCL", 22903), nullptr; }
  void abort(void* fabric) override { static_cast<Fabric*>(fabric)->is_aborted = true; }

 private:
  static constexpr std::align_val_t kAlignment{256};

  // As CUDA does before it lets go of memory.
  void wait_for_all() const {
    while (unfinished_ > 0 && getpid() == pid_) std::this_thread::sleep_for(100us);
  }

  // The framework's stream is null, and has always done all that it was given.
  Fault queue(void* stream, std::function<void()> work) {
    if (stream == nullptr) return work(), fault_.load();
    ++unfinished_;
    static_cast<Stream*>(stream)->add([this, work = std::move(work)] { work(), --unfinished_; });
    return fault_;
  }

  Event record(void* stream) {
    auto event = std::make_shared<std::atomic<bool>>();
    queue(stream, [event] { *event = true, event->notify_all(); });
    return event;
  }

  void require(const void* place, std::size_t bytes) {
    const std::scoped_lock lock(mutex_);
    const auto* const first = static_cast<const std::byte*>(place);
    const auto after = allocations_.upper_bound(first);
    if (after == allocations_.begin() || first + bytes > std::prev(after)->first + std::prev(after)->second)
      fault_ = "an illegal memory access";
    if (reinterpret_cast<std::uintptr_t>(place) % 8 != 0) fault_ = "a misaligned address";
  }

  void check_reach(const Launch& launch) {
    require(launch.jobs, launch.job_count * sizeof(KernelJob));
    if (launch.sums != nullptr) require(launch.sums, launch.blocks * sizeof(Sums));
    for (const KernelJob& job : std::span(launch.jobs, launch.job_count)) {
      const auto bytes_in = [&](Compression form) {
        return form == Compression::none ? job.count * size_of(job.dtype) : kernels::encoded_bytes(form, job.count);
      };
      if (launch.kernel <= Kernel::encode) require(job.target, bytes_in(job.form));
      for (const Term& term : std::span(launch.terms + job.first_term, job.terms))
        require(term.values, bytes_in(term.form));
      for (const std::byte* state : job.state) {
        if (state != nullptr) require(state, job.count * std::max(sizeof(float), size_of(job.dtype)));
      }
    }
  }

  std::string name_;
  int pid_ = getpid();
  std::size_t capacity_ = static_cast<std::size_t>(setting("EMULATED_MEMORY", 1 << 30)) << 20U;
  bool is_silent_ = has_fault("silence");
  int fabrics_ = 0;
  int connections_ = 0;
  std::mutex launching_;
  Event last_exchange_;
  std::mutex mutex_;
  std::map<const std::byte*, std::size_t> allocations_;
  std::atomic<int> unfinished_ = 0;
  std::atomic<Fault> fault_ = nullptr;
};

}  // namespace

// For tests: all that Covey has ever allocated on the GPU, and how much of the GPU a framework's cache takes up.
extern "C" std::size_t emulated_bytes_allocated() { return bytes_allocated; }
extern "C" void emulated_fill_cache(std::size_t bytes) { bytes_in_cache = bytes; }

Fault covey_open_gpu(int /*version*/, int /*index*/, Driver** driver) {
  const std::size_t rank = parse_number<std::size_t>(get_variable("RANK").value_or("0")).value_or(0);
  const std::vector<std::string> names = split(get_variable("EMULATED_GPUS").value_or(""), ',');
  const std::string name = rank < names.size() && !names[rank].empty() ? names[rank] : cat(getpid());
  static auto* const emulator = new Emulator(name);
  if (name != "-") *driver = emulator;
  return nullptr;
}

}  // namespace covey::gpu
