#include "gpu/fabric.h"

#include "base/parallel.h"
#include "base/text.h"

namespace covey::gpu {
namespace {

constexpr double kTickSeconds = 0.1;
constexpr std::string_view kDuring = "an exchange between GPUs";
constexpr std::string_view kAdvice = "; NCCL_DEBUG=INFO tells more, and COVEY_NCCL=0 goes without NCCL";

}  // namespace

Fabric::Fabric(const Group& group, Gpu& gpu, void* connected)
    : communicator_(group.communicator()), gpu_(gpu), order_(LaunchOrder::of(gpu.driver())), fabric_(connected) {
  watcher_ = start_background_thread([this] { watch(); });
  counter_ = start_background_thread([this] { count_progress(); });
  ++order_.fabrics;
}

Fabric::~Fabric() {
  --order_.fabrics;
  if (communicator_->engine().is_forked_copy()) {
    watcher_.detach();
    counter_.detach();
    return;
  }
  drop_finished();
  {
    const std::scoped_lock lock(mutex_);
    is_over_ = true;
  }
  ended_.notify_all();
  watcher_.join();
  counter_.join();
}

void Fabric::finish() {
  gpu_.finish(Gpu::side);
  drop_finished();
  communicator_->engine().check(kDuring);
}

void Fabric::launch(std::span<const Transfer> transfers) {
  net::ProgressEngine& engine = communicator_->engine();
  const Deadline deadline(engine.settings().timeout);
  bool has_acted = false;
  gpu_.wait_until([&] {
    const std::scoped_lock lock(mutex_);
    engine.check(kDuring);
    is_in_call_ = true;
    bool ready = false;
    Fault fault = nullptr;
    if (!std::exchange(has_acted, true))
      fault = gpu_.driver().exchange(fabric_, gpu_.stream(Gpu::side), transfers.data(), transfers.size());
    if (fault == nullptr) fault = gpu_.driver().poll(fabric_, &ready);
    if (fault == nullptr && !ready && deadline.passed()) fault = "it cannot connect in time";
    if (fault == nullptr) return ready;
    engine.fail_through_peer(cat("NCCL failed on ", engine.name(engine.rank()), ": ", fault, kAdvice));
    engine.check(kDuring);
    return false;
  });
}

void Fabric::exchange(std::span<const Transfer> transfers) {
  if (transfers.empty()) return;
  net::ProgressEngine& engine = communicator_->engine();
  order_.follow_last(gpu_);
  launch(transfers);
  Pending pending{gpu_.mark(Gpu::side)};
  order_.set_last(gpu_, pending.mark);
  for (const Transfer& transfer : transfers) {
    pending.peers.insert(transfer.peer);
    if (transfer.sends)
      engine.meter.add_bytes(engine.name(engine.rank()), communicator_->name(transfer.peer), transfer.bytes);
  }
  const std::scoped_lock lock(mutex_);
  if (pending_.empty()) progressed_ = Clock::now();
  pending_.push_back(std::move(pending));
  is_in_call_ = false;
}

// A GPU that has failed finishes nothing, which the deadline then reports.
void Fabric::drop_finished() {
  for (Gpu::Mark oldest;; oldest.reset()) {
    std::unique_lock lock(mutex_);
    if (pending_.empty()) return;
    oldest = pending_.front().mark;
    lock.unlock();
    bool done = false;
    if (gpu_.driver().query(oldest.get(), &done) != nullptr || !done) return;
    lock.lock();
    if (!pending_.empty() && pending_.front().mark == oldest) pending_.pop_front();
    progressed_ = Clock::now();
  }
}

void Fabric::count_progress() {
  for (std::unique_lock lock(mutex_); !ended_.wait_for(lock, Seconds(kTickSeconds / 2), [&] { return is_over_; });
       lock.lock()) {
    lock.unlock();
    drop_finished();
  }
}

std::string Fabric::find_trouble() {
  constexpr std::size_t kMaxNamed = 4;
  bool ready = false;
  if (const Fault fault = fabric_ != nullptr ? gpu_.driver().poll(fabric_, &ready) : nullptr) return fault;
  const double timeout = communicator_->engine().settings().timeout;
  if (pending_.empty() || seconds_since(progressed_) < timeout) return "";
  std::vector<std::string> names;
  for (const int peer : pending_.front().peers) names.push_back(communicator_->name(peer));
  return cat("an exchange with ", names.size() > kMaxNamed ? cat(names.size(), " ranks") : join(names),
             " has not moved for ", timeout, " s (COVEY_TIMEOUT)");
}

void Fabric::watch() {
  net::ProgressEngine& engine = communicator_->engine();
  std::unique_lock lock(mutex_);
  while (!ended_.wait_for(lock, Seconds(kTickSeconds), [&] { return is_over_; }) && engine.usable()) {
    if (const std::string trouble = find_trouble(); !trouble.empty())
      engine.fail_through_peer(cat("NCCL failed on ", engine.name(engine.rank()), ": ", trouble, kAdvice));
  }
  // An abort may wait for the other ranks' aborts, so an idle fabric is left until the process ends.
  if (fabric_ != nullptr && (is_in_call_ || !pending_.empty())) gpu_.driver().abort(std::exchange(fabric_, nullptr));
}

}  // namespace covey::gpu
