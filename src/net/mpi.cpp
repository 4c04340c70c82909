#include "net/mpi.h"

#include <dlfcn.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <list>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/parallel.h"
#include "base/text.h"
#include "net/control.h"
#include "net/mpi_calls.h"

namespace covey::net {
namespace {

// One frame, on its way to or from MPI. One of no bytes ends a stream.
struct Slot {
  struct alignas(kCacheLine) Frame {
    FrameHeader header;
    std::array<std::byte, kMaxPayload> payload;
  };

  std::unique_ptr<Frame> frame = std::make_unique_for_overwrite<Frame>();
  MpiCalls::Request request;
};

// Null if it cannot be loaded, and dlerror() then says why.
void* find_entry() {
  void* const library = dlopen("libcovey_mpi.so", RTLD_NOW | RTLD_LOCAL);
  return library != nullptr ? dlsym(library, "covey_open_mpi") : nullptr;
}

MpiCalls& load_calls() {
  require_mpi();
  MpiCalls* const calls = reinterpret_cast<decltype(&covey_open_mpi)>(find_entry())(MpiCalls::kVersion);
  if (calls == nullptr) fail("libcovey_mpi.so belongs to another release of Covey");
  return *calls;
}

// A process has one MPI library, which takes calls from one thread at a time.
class Library {
 public:
  static Library& get(int rank, int size) {
    static auto* const library = new Library;  // It must outlast whatever a program keeps until it exits.
    if (library->rank != rank || library->size != size) {
      fail("MPI knows this process as rank ", library->rank, " of ", library->size, ", and the job as rank ", rank,
           " of ", size, "; start it with mpirun or srun. Under srun, set COVEY_KEY, and ranks meet without MPI");
    }
    return *library;
  }

  // MPI moves bytes only inside its calls, and a rank that has sent its last frame may go on to compute for long.
  void keep_moving() {
    const std::scoped_lock lock(mutex);
    if (mover_.joinable()) return;
    mover_ = start_background_thread([this] {
      for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        const std::scoped_lock held(mutex);
        if (ended) return;
        calls.make_progress();
      }
    });
  }

  std::mutex mutex;
  MpiCalls& calls = load_calls();
  int rank = 0;
  int size = 0;
  int generations = 0;
  bool ended = false;
  std::list<Slot> abandoned;  ///< MPI may still use them.

 private:
  Library() {
    MpiCalls::Start start;
    if (const MpiCalls::Fault fault = calls.start(&Library::end, this, &start)) fail(fault);
    rank = start.rank;
    size = start.size;
    if (start.is_ours) on_exit(&Library::finalise, this);
  }

  static void end(void* library) {
    const std::scoped_lock lock(static_cast<Library*>(library)->mutex);
    static_cast<Library*>(library)->ended = true;
  }

  // MPI_Finalize() waits for all ranks, so a process that has failed must skip it.
  static void finalise(int status, void* library) {
    const auto& own = *static_cast<Library*>(library);
    if (status == 0 && !own.ended && getpid() == own.pid_) own.calls.finalise();
  }

  int pid_ = getpid();  // A forked child inherits the call of finalise().
  std::thread mover_;
};

void check(MpiCalls::Fault fault) {
  if (fault != nullptr) throw PeerError(cat("MPI failed: ", fault));
}

class MpiLink final : public Link {
 public:
  MpiLink(Library& mpi, int peer, int tag)
      : mpi_(mpi), peer_(peer), tag_(tag), timer_(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC)) {
    const std::scoped_lock lock(mpi_.mutex);
    for (Slot& slot : incoming_) expect(slot);
  }

  ~MpiLink() override {
    const std::scoped_lock lock(mpi_.mutex);
    for (Slot& slot : incoming_) {
      if (mpi_.ended || !slot.request.is_pending) continue;
      mpi_.calls.cancel(&slot.request);
      if (!is_done(slot)) mpi_.abandoned.push_back(std::move(slot));
    }
    for (Slot& slot : outgoing_) {
      if (!is_done(slot)) mpi_.abandoned.push_back(std::move(slot));
    }
  }

  bool write(const FrameHeader& header, const std::byte* payload) override {
    const std::scoped_lock lock(mpi_.mutex);
    Slot& slot = outgoing_.at(written_ % kSlots);
    if (mpi_.ended || !is_done(slot)) return false;
    slot.frame->header = header;
    std::copy_n(payload, header.bytes, slot.frame->payload.data());
    check(
        mpi_.calls.send(slot.frame.get(), static_cast<int>(sizeof header + header.bytes), peer_, tag_, &slot.request));
    ++written_;
    nap_ = kShortestNap;
    return true;
  }

  const FrameHeader* peek() override {
    Slot& slot = incoming_.at(read_ % kSlots);
    if (!has_frame_ && !ended_) {
      const std::scoped_lock lock(mpi_.mutex);
      int bytes = 0;
      if (mpi_.ended || !is_done(slot, &bytes)) return nullptr;
      ended_ = bytes == 0;
      has_frame_ = !ended_;
      if (has_frame_ &&
          (std::cmp_less(bytes, sizeof(FrameHeader)) || slot.frame->header.bytes != bytes - sizeof(FrameHeader)))
        fail("a frame whose length is not the one that it announces");
    }
    return has_frame_ ? &slot.frame->header : nullptr;
  }

  std::optional<const std::byte*> payload(std::byte* into) override {
    const Slot::Frame& frame = *incoming_.at(read_ % kSlots).frame;
    if (into == nullptr) return frame.payload.data();
    std::copy_n(frame.payload.data(), frame.header.bytes, into);
    return into;
  }

  void pop() override {
    const std::scoped_lock lock(mpi_.mutex);
    if (!mpi_.ended) expect(incoming_.at(read_++ % kSlots));
    has_frame_ = false;
    nap_ = kShortestNap;
  }

  // MPI has no descriptor to poll, so this sleeps for a time that grows while nothing happens.
  std::optional<pollfd> arm(bool to_read, bool to_write) override {
    if (!to_read && !to_write) return pollfd{.fd = -1};
    const itimerspec once{.it_value = {.tv_nsec = std::exchange(nap_, std::min(2 * nap_, kLongestNap))}};
    timerfd_settime(timer_.get(), 0, &once, nullptr);
    return pollfd{.fd = timer_.get(), .events = POLLIN};
  }

  void disarm(short /*events*/) override {}

  void finish_writing() override {
    const std::scoped_lock lock(mpi_.mutex);
    if (!mpi_.ended) mpi_.calls.send(nullptr, 0, peer_, tag_, &outgoing_.back().request);
  }

  [[nodiscard]] bool ended() const override { return ended_; }
  [[nodiscard]] bool shares_memory() const override { return false; }

  [[nodiscard]] bool in_flight() const override {
    const std::scoped_lock lock(mpi_.mutex);
    return !std::all_of(outgoing_.begin(), outgoing_.begin() + kSlots, [this](Slot& slot) { return is_done(slot); });
  }

 private:
  static constexpr std::size_t kSlots = 8;
  static constexpr long kShortestNap = 20'000;
  static constexpr long kLongestNap = 2'000'000;

  void expect(Slot& slot) const {
    check(mpi_.calls.receive(slot.frame.get(), sizeof(Slot::Frame), peer_, tag_, &slot.request));
  }

  bool is_done(Slot& slot, int* bytes = nullptr) const {
    return mpi_.ended || mpi_.calls.is_done(&slot.request, bytes);
  }

  Library& mpi_;
  int peer_;
  int tag_;
  Fd timer_;
  std::array<Slot, kSlots> incoming_;
  mutable std::array<Slot, kSlots + 1> outgoing_;  // The last is for the end of the stream.
  std::size_t written_ = 0;
  std::size_t read_ = 0;
  long nap_ = kShortestNap;
  bool has_frame_ = false;
  bool ended_ = false;
};

class MpiRendezvous final : public Rendezvous {
 public:
  MpiRendezvous(Library& mpi, std::string key) : mpi_(mpi), key_(std::move(key)) {
    const std::string made = gather(key_.empty() ? to_hex(random_bytes(32)) : "").front();
    if (key_.empty()) key_ = made;
  }

  std::string key() override { return key_; }

  std::vector<Card> exchange(const std::string& card) override {
    std::vector<Card> cards;
    for (std::string& bytes : gather(card)) cards.push_back({std::move(bytes)});
    return cards;
  }

 private:
  std::vector<std::string> gather(const std::string& own) {
    const std::scoped_lock lock(mpi_.mutex);
    int longest = static_cast<int>(own.size());
    check(mpi_.calls.take_largest(&longest));
    std::string padded = Writer().put_text(own).bytes();
    padded.resize(sizeof(std::uint32_t) + longest);
    const auto length = static_cast<int>(padded.size());
    std::string all(padded.size() * mpi_.size, '\0');
    check(mpi_.calls.all_gather(padded.data(), length, all.data()));
    std::vector<std::string> texts;
    for (Reader reader(all); !reader.rest().empty();) texts.push_back(Reader(reader.get_raw(length)).get_text());
    return texts;
  }

  Library& mpi_;
  std::string key_;
};

}  // namespace

bool has_mpi() { return find_entry() != nullptr; }

void require_mpi() {
  if (!has_mpi())
    fail("this Covey was built without MPI, or cannot load it; build it with -DCOVEY_MPI=ON: ", dlerror());
}

std::shared_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size, std::string key) {
  return std::make_shared<MpiRendezvous>(Library::get(rank, size), std::move(key));
}

std::function<std::unique_ptr<Link>(int)> open_mpi_links(int rank, int size) {
  constexpr int kTags = 32767;  // Every MPI supports at least this many.
  Library& mpi = Library::get(rank, size);
  mpi.keep_moving();
  return [&mpi, tag = 1 + mpi.generations++ % kTags](int peer) { return std::make_unique<MpiLink>(mpi, peer, tag); };
}

}  // namespace covey::net
