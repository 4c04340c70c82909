#include <array>
#include <atomic>
#include <cstring>

#include "base/text.h"
#include "kernels/reduce.h"
#include "net/link.h"
#include "net/memory.h"

// One ring of frames for each direction, each with one writer and one reader. The socket carries no data: a byte on
// it wakes a peer that said it would sleep, and its end tells that the peer is gone.
namespace covey::net {
namespace {

constexpr std::size_t kRingBytes = 512 * kKiB;
constexpr std::size_t kCountersBytes = 64 * kKiB;  // A whole number of pages on every platform.
constexpr std::size_t kLinkBytes = kCountersBytes + 2 * kRingBytes;

// Two lines apart, since processors fetch lines in pairs.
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

std::size_t frame_bytes(const FrameHeader& header) { return sizeof header + round_up(header.bytes, kCacheLine); }

class SharedMemoryLink final : public Link {
 public:
  SharedMemoryLink(Socket socket, std::shared_ptr<Memory> memory, bool first)
      : socket_(std::move(socket)),
        memory_(std::move(memory)),
        out_(*memory_, first ? 0 : 1),
        in_(*memory_, first ? 1 : 0) {}

  bool write(const FrameHeader& header, const std::byte* payload) override {
    needed_ = frame_bytes(header);
    if (!has_room()) return false;
    std::byte* place = out_.at(out_.written);
    std::memcpy(place, &header, sizeof header);
    kernels::copy(place + sizeof header, payload, header.bytes);
    out_.written += needed_;
    out_.counters->written = out_.written;
    wake_if(out_.counters->reader_sleeps);
    return true;
  }

  const FrameHeader* peek() override {
    if (!has_frame()) return nullptr;
    std::memcpy(&header_, in_.at(in_.consumed), sizeof header_);
    if (header_.bytes > kMaxPayload) fail("a frame of ", header_.bytes, " bytes; the limit is ", kMaxPayload);
    return &header_;
  }

  std::optional<const std::byte*> payload(std::byte* into) override {
    const std::byte* place = in_.at(in_.consumed) + sizeof header_;
    if (into == nullptr) return place;
    kernels::copy(into, place, header_.bytes);
    return into;
  }

  void pop() override {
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
  bool has_room() {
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
  std::size_t needed_ = 0;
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
