#include <vector>

#include "base/bytes.h"
#include "net/link.h"

namespace covey::net {
namespace {

class TcpLink final : public Link {
 public:
  explicit TcpLink(Socket socket) : socket_(std::move(socket)) {}

  bool write(const FrameHeader& header, const std::byte* payload) override {
    const auto head = as_text(std::as_bytes(std::span(&header, 1)));
    const auto body = as_text({payload, header.bytes});
    const std::size_t of_head = std::min(written_, head.size());
    const auto sent = socket_.send_some(head.substr(of_head), body.substr(written_ - of_head));
    if (!sent) ended_ = true;
    written_ += sent.value_or(0);
    if (written_ < head.size() + body.size()) return false;
    written_ = 0;
    return true;
  }

  const FrameHeader* peek() override {
    if (!fill(reinterpret_cast<std::byte*>(&header_), sizeof header_, header_filled_)) return nullptr;
    if (header_.bytes > kMaxPayload) fail("a frame of ", header_.bytes, " bytes; the limit is ", kMaxPayload);
    return &header_;
  }

  std::optional<const std::byte*> payload(std::byte* into) override {
    if (into == nullptr) {
      if (bounce_.size() < header_.bytes) bounce_.resize(header_.bytes);
      into = bounce_.data();
    }
    if (!fill(into, header_.bytes, payload_filled_)) return std::nullopt;
    return into;
  }

  void pop() override { header_filled_ = payload_filled_ = 0; }

  std::optional<pollfd> arm(bool to_read, bool to_write) override {
    if (to_read && socket_.has_buffered()) return std::nullopt;
    return pollfd{.fd = socket_.fd(), .events = static_cast<short>((to_read ? POLLIN : 0) | (to_write ? POLLOUT : 0))};
  }

  void disarm(short /*events*/) override {}
  void finish_writing() override { socket_.finish_writing(); }
  [[nodiscard]] bool ended() const override { return ended_; }
  [[nodiscard]] bool shares_memory() const override { return false; }
  [[nodiscard]] bool in_flight() const override { return !ended_ && socket_.has_unacknowledged(); }
  [[nodiscard]] double seconds_unanswered() const override { return socket_.seconds_unanswered(); }

 private:
  bool fill(std::byte* into, std::size_t size, std::size_t& filled) {
    if (filled < size) {
      const auto received = socket_.receive_some(into + filled, size - filled);
      if (!received) ended_ = true;
      filled += received.value_or(0);
    }
    return filled == size;
  }

  Socket socket_;
  FrameHeader header_;
  std::vector<std::byte> bounce_;
  std::size_t written_ = 0;
  std::size_t header_filled_ = 0;
  std::size_t payload_filled_ = 0;
  bool ended_ = false;
};

}  // namespace

std::unique_ptr<Link> make_tcp_link(Socket socket) { return std::make_unique<TcpLink>(std::move(socket)); }

}  // namespace covey::net
