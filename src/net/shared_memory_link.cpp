#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/text.h"
#include "kernels/reduce.h"
#include "net/link.h"
#include "net/memory.h"

// One ring of frames for each direction, each with one writer and one reader. The socket carries no data: a byte on
// it wakes a peer that said it would sleep, and its end tells that the peer is gone.
//
// A large payload lies in a *slot*, which then belongs to its reader. So with traffic both ways, each rank writes to
// lines that it has just read. Between distant cores that is over twice as fast as writing to lines that the peer
// holds.
namespace covey::net {
namespace {

constexpr std::size_t kRingBytes = 128 * kKiB;
constexpr std::size_t kMaxInlineBytes = 2 * kKiB;
constexpr std::size_t kSlotsEach = 4;
constexpr std::size_t kCountersBytes = 64 * kKiB;  // A whole number of pages on every platform.
constexpr std::size_t kSlotsOffset = kCountersBytes + 2 * kRingBytes;
constexpr std::size_t kLinkBytes = kSlotsOffset + 2 * kSlotsEach * kMaxPayload;

// The counters are two cache lines apart, since processors fetch lines in pairs.
struct Counters {
  alignas(2 * kCacheLine) std::atomic<std::uint64_t> written;
  alignas(2 * kCacheLine) std::atomic<std::uint64_t> consumed;
  alignas(2 * kCacheLine) std::atomic<bool> reader_sleeps;
  alignas(2 * kCacheLine) std::atomic<bool> writer_sleeps;
};

struct Ring {
  Ring(const Memory& memory, std::size_t index)
      : counters(reinterpret_cast<Counters*>(memory.data()) + index),
        frames(memory.mirror(kCountersBytes + index * kRingBytes, kRingBytes)) {}

  [[nodiscard]] std::byte* at(std::uint64_t position) const { return frames->data() + position % kRingBytes; }

  Counters* counters;
  std::shared_ptr<Memory> frames;
  std::uint64_t written = 0;  // The own counter, and the last value seen of the peer's.
  std::uint64_t consumed = 0;
};

bool takes_slot(const FrameHeader& header) { return header.bytes > kMaxInlineBytes; }

std::size_t frame_bytes(const FrameHeader& header) {
  return sizeof header + (takes_slot(header) ? 0 : round_up(header.bytes, kCacheLine));
}

class SharedMemoryLink final : public Link {
 public:
  SharedMemoryLink(Socket socket, std::shared_ptr<Memory> memory, bool first)
      : socket_(std::move(socket)),
        memory_(std::move(memory)),
        out_(*memory_, first ? 0 : 1),
        in_(*memory_, first ? 1 : 0) {
    for (std::size_t index = 0; index < kSlotsEach; ++index) slots_.push_back(first ? index : kSlotsEach + index);
  }

  bool write(const FrameHeader& header, const std::byte* payload) override {
    needed_ = frame_bytes(header);
    needs_slot_ = takes_slot(header);
    if (!has_room()) return false;
    std::byte* place = out_.at(out_.written);
    FrameHeader placed = header;
    if (needs_slot_) {
      placed.slot = slots_.back();
      slots_.pop_back();
    }
    kernels::copy(payload_at(place, placed), payload, header.bytes);
    std::memcpy(place, &placed, sizeof placed);
    out_.written += needed_;
    out_.counters->written = out_.written;
    wake_if(out_.counters->reader_sleeps);
    return true;
  }

  const FrameHeader* peek() override {
    if (!has_frame()) return nullptr;
    std::memcpy(&header_, in_.at(in_.consumed), sizeof header_);
    if (header_.bytes > kMaxPayload) fail("a frame of ", header_.bytes, " bytes; the limit is ", kMaxPayload);
    if (header_.slot >= 2 * kSlotsEach) fail("a frame in slot ", header_.slot, ", which does not exist");
    return &header_;
  }

  std::optional<const std::byte*> payload(std::byte* into) override {
    const std::byte* place = payload_at(in_.at(in_.consumed), header_);
    if (into == nullptr) return place;
    kernels::copy(into, place, header_.bytes);
    return into;
  }

  void pop() override {
    if (takes_slot(header_)) slots_.push_back(header_.slot);
    if (slots_.size() > kSlotsEach) {
      spare_slots() |= 1ULL << slots_.front();
      slots_.erase(slots_.begin());
    }
    in_.consumed += frame_bytes(header_);
    in_.counters->consumed = in_.consumed;
    wake_if(in_.counters->writer_sleeps);
  }

  std::optional<pollfd> arm(bool to_read, bool to_write) override {
    in_.counters->reader_sleeps = to_read;
    out_.counters->writer_sleeps = to_write;
    if ((to_read && has_frame()) || (to_write && has_room())) return std::nullopt;
    return pollfd{.fd = socket_.fd(), .events = POLLIN};
  }

  void disarm(short events) override {
    in_.counters->reader_sleeps = false;
    out_.counters->writer_sleeps = false;
    std::array<char, 64> rings{};
    if (events != 0 && !socket_.receive_some(rings.data(), rings.size())) ended_ = true;
  }

  void finish_writing() override { socket_.finish_writing(); }
  [[nodiscard]] bool ended() const override { return ended_; }
  [[nodiscard]] bool shares_memory() const override { return true; }

 private:
  [[nodiscard]] std::byte* payload_at(std::byte* frame, const FrameHeader& header) const {
    return takes_slot(header) ? memory_->data() + kSlotsOffset + header.slot * kMaxPayload : frame + sizeof header;
  }

  // A bit for each slot that neither rank holds. No rank keeps more than half, so the other always gets one.
  [[nodiscard]] std::atomic<std::uint64_t>& spare_slots() const {
    return *reinterpret_cast<std::atomic<std::uint64_t>*>(memory_->data() + 2 * sizeof(Counters));
  }

  bool has_slot() {
    for (std::uint64_t slot = 0; slots_.empty() && slot < 2 * kSlotsEach; ++slot) {
      const std::uint64_t bit = 1ULL << slot;
      if ((spare_slots() & bit) != 0 && (spare_slots().fetch_and(~bit) & bit) != 0) slots_.push_back(slot);
    }
    return !slots_.empty();
  }

  bool has_room() {
    if (needs_slot_ && !has_slot()) return false;
    if (out_.written + needed_ - out_.consumed > kRingBytes) out_.consumed = out_.counters->consumed;
    return out_.written + needed_ - out_.consumed <= kRingBytes;
  }

  bool has_frame() {
    if (in_.written <= in_.consumed) in_.written = in_.counters->written;
    return in_.written > in_.consumed;
  }

  void wake_if(std::atomic<bool>& sleeps) const {
    if (sleeps && sleeps.exchange(false)) static_cast<void>(socket_.send_some("!"));
  }

  Socket socket_;
  std::shared_ptr<Memory> memory_;
  Ring out_;
  Ring in_;
  FrameHeader header_;
  std::vector<std::uint64_t> slots_;  // This rank may write these. The one read most recently comes last.
  std::size_t needed_ = 0;
  bool needs_slot_ = false;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Link> make_shared_memory_link(Socket socket, bool creates, Deadline deadline) {
  std::shared_ptr<Memory> memory;
  if (creates) {
    memory = Memory::make_shared(kLinkBytes);
    socket.send_all("m", deadline, memory->descriptor());
  } else {
    std::deque<Fd> descriptors;
    socket.receive_all(1, deadline, &descriptors);
    if (descriptors.empty()) fail("a peer's shared memory did not arrive (raise ulimit -n)");
    memory = Memory::attach(std::move(descriptors.front()), kLinkBytes);
  }
  return std::make_unique<SharedMemoryLink>(std::move(socket), std::move(memory), creates);
}

}  // namespace covey::net
