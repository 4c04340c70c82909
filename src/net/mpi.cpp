#include "net/mpi.h"

#include <mpi.h>
#include <sys/timerfd.h>

#include <array>
#include <cstdlib>
#include <list>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/text.h"
#include "net/control.h"

namespace covey::net {
namespace {

// One frame, on its way to or from MPI. One of no bytes ends a stream.
struct Slot {
  struct alignas(kCacheLine) Frame {
    FrameHeader header;
    std::array<std::byte, kMaxPayload> payload;
  };

  std::unique_ptr<Frame> frame = std::make_unique_for_overwrite<Frame>();
  MPI_Request request = MPI_REQUEST_NULL;
};

// MPI is there once for a process, and takes one thread's calls at a time.
class Library {
 public:
  static Library& get(int rank, int size) {
    static auto* const library = new Library;  // It must outlast whatever a program keeps until it exits.
    if (library->rank != rank || library->size != size) {
      fail("MPI knows this process as rank ", library->rank, " of ", library->size, ", and the job as rank ", rank,
           " of ", size, "; start it with mpirun or srun");
    }
    return *library;
  }

  // MPI moves bytes only inside its calls, and a rank that has sent its last frame may go on to compute for long.
  void keep_moving() {
    const std::scoped_lock lock(mutex);
    if (mover_.joinable()) return;
    mover_ = start_background_thread([this] {
      for (int found = 0;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        const std::scoped_lock held(mutex);
        if (ended) return;
        MPI_Iprobe(MPI_ANY_SOURCE, 0, world, &found, MPI_STATUS_IGNORE);
      }
    });
  }

  std::mutex mutex;
  MPI_Comm world = MPI_COMM_NULL;
  int rank = 0;
  int size = 0;
  int meshes = 0;
  bool ended = false;
  std::list<Slot> abandoned;  ///< MPI may still use them.

 private:
  Library() {
    int started = 0;
    int threads = 0;
    MPI_Initialized(&started);
    started != 0 ? MPI_Query_thread(&threads) : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &threads);
    if (threads < (started != 0 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SERIALIZED))
      fail("Covey calls MPI from threads of its own; start MPI with MPI_THREAD_MULTIPLE, or leave that to Covey");
    MPI_Comm_dup(MPI_COMM_WORLD, &world);
    MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN);
    MPI_Comm_rank(world, &rank);
    MPI_Comm_size(world, &size);
    // MPI_Finalize() deletes this attribute first of all, whoever calls it.
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, &Library::end, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
    if (started == 0) on_exit(&Library::finalise, this);
  }

  static int end(MPI_Comm /*self*/, int /*key*/, void* library, void* /*unused*/) {
    const std::scoped_lock lock(static_cast<Library*>(library)->mutex);
    static_cast<Library*>(library)->ended = true;
    return MPI_SUCCESS;
  }

  // It waits for all ranks, which a process that has failed must not.
  static void finalise(int status, void* library) {
    if (status == 0 && !static_cast<Library*>(library)->ended) MPI_Finalize();
  }

  std::thread mover_;
};

void check(int result) {
  if (result == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(result, text.data(), &length);
  throw PeerError(cat("MPI failed: ", text.data()));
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
      if (mpi_.ended || slot.request == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&slot.request);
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
    check(MPI_Isend(slot.frame.get(), static_cast<int>(sizeof header + header.bytes), MPI_BYTE, peer_, tag_, mpi_.world,
                    &slot.request));
    ++written_;
    nap_ = kShortestNap;
    return true;
  }

  const FrameHeader* peek() override {
    Slot& slot = incoming_.at(read_ % kSlots);
    if (!has_frame_ && !ended_) {
      const std::scoped_lock lock(mpi_.mutex);
      MPI_Status status;
      if (mpi_.ended || !is_done(slot, &status)) return nullptr;
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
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

  // MPI has nothing to poll, so a sleep is a nap that grows while nothing happens.
  std::optional<pollfd> arm(bool to_read, bool to_write) override {
    if (!to_read && !to_write) return pollfd{.fd = -1};
    const itimerspec once{.it_value = {.tv_nsec = std::exchange(nap_, std::min(2 * nap_, kLongestNap))}};
    timerfd_settime(timer_.get(), 0, &once, nullptr);
    return pollfd{.fd = timer_.get(), .events = POLLIN};
  }

  void disarm(short /*events*/) override {}

  void finish_writing() override {
    const std::scoped_lock lock(mpi_.mutex);
    if (!mpi_.ended) MPI_Isend(nullptr, 0, MPI_BYTE, peer_, tag_, mpi_.world, &outgoing_.back().request);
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
    check(MPI_Irecv(slot.frame.get(), sizeof(Slot::Frame), MPI_BYTE, peer_, tag_, mpi_.world, &slot.request));
  }

  bool is_done(Slot& slot, MPI_Status* status = MPI_STATUS_IGNORE) const {
    int done = 1;
    return mpi_.ended || (MPI_Test(&slot.request, &done, status) == MPI_SUCCESS && done != 0);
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
    check(MPI_Allreduce(MPI_IN_PLACE, &longest, 1, MPI_INT, MPI_MAX, mpi_.world));
    std::string padded = Writer().put_text(own).bytes();
    padded.resize(sizeof(std::uint32_t) + longest);
    const auto length = static_cast<int>(padded.size());
    std::string all(padded.size() * mpi_.size, '\0');
    check(MPI_Allgather(padded.data(), length, MPI_BYTE, all.data(), length, MPI_BYTE, mpi_.world));
    std::vector<std::string> texts;
    for (Reader reader(all); !reader.rest().empty();) texts.push_back(Reader(reader.get_raw(length)).get_text());
    return texts;
  }

  Library& mpi_;
  std::string key_;
};

}  // namespace

bool has_mpi() { return true; }

std::shared_ptr<Rendezvous> make_mpi_rendezvous(int rank, int size, std::string key) {
  return std::make_shared<MpiRendezvous>(Library::get(rank, size), std::move(key));
}

std::function<std::unique_ptr<Link>(int)> open_mpi_links(int rank, int size) {
  constexpr int kTags = 32767;  // The least that MPI promises.
  Library& mpi = Library::get(rank, size);
  mpi.keep_moving();
  return [&mpi, tag = 1 + mpi.meshes++ % kTags](int peer) { return std::make_unique<MpiLink>(mpi, peer, tag); };
}

}  // namespace covey::net
