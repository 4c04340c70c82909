#include "net/channel.h"

#include "base/bytes.h"

namespace covey::net {

std::byte* Message::make_room(std::size_t bytes) {
  body = Matrix::allocate(1, bytes, DType::uint8);
  return body.data;
}

Message& Message::with_text(std::string_view text) {
  text.copy(reinterpret_cast<char*>(make_room(text.size())), text.size());
  return *this;
}

std::string_view Message::text() const { return as_text(body.span()); }

void Channel::send(Message message) {
  message.head.bytes = message.body.span().size();
  queued_bytes_ += sizeof message.head + message.head.bytes;
  outgoing_.push_back(std::move(message));
  if (outgoing_.size() == 1) flush();
}

void Channel::flush() {
  while (!outgoing_.empty()) {
    const Message& next = outgoing_.front();
    const auto head = as_text(std::as_bytes(std::span(&next.head, 1)));
    const std::size_t of_head = std::min(written_, head.size());
    const std::size_t whole = head.size() + next.head.bytes;
    // The reading side reports a closed connection, after it has delivered the messages that came before.
    written_ += socket_.send_some(head.substr(of_head), next.text().substr(written_ - of_head)).value_or(whole);
    if (written_ < whole) return;
    written_ = 0;
    queued_bytes_ -= whole;
    spoke_ = Clock::now();
    outgoing_.pop_front();
  }
}

bool Channel::fill(std::byte* into, std::size_t size, std::size_t& filled) {
  if (filled == size) return true;
  const auto received = socket_.receive_some(into + filled, size - filled);
  ended_ = ended_ || !received;
  if (received > 0U) heard_ = Clock::now();
  filled += received.value_or(0);
  return readable_ = filled == size;
}

std::optional<Message> Channel::receive() {
  while (readable_ && fill(reinterpret_cast<std::byte*>(&incoming_.head), sizeof incoming_.head, head_filled_)) {
    const std::size_t bytes = incoming_.head.bytes;
    if (bytes > kMaxBodyBytes) fail("a message of ", bytes, " bytes; the limit is ", kMaxBodyBytes);
    if (bytes > 0 && !incoming_.body.keeper) incoming_.make_room(bytes);
    if (!fill(incoming_.body.data, bytes, body_filled_)) break;
    head_filled_ = body_filled_ = 0;
    if (Message message = std::exchange(incoming_, {}); message.head.kind != 0) return message;
  }
  return std::nullopt;
}

void Channel::attend(std::span<Channel* const> channels, const Waker& waker, double timeout) {
  constexpr double kTickSeconds = 0.1;
  const double interval = std::min(1.0, timeout / 10);
  std::vector entries = {waker.entry()};
  for (Channel* channel : channels) {
    if (channel->outgoing_.empty() && seconds_since(channel->spoke_) > interval) channel->send({});
    entries.push_back({.fd = channel->ended_ ? -1 : channel->socket_.fd(),
                       .events = static_cast<short>(POLLIN | (channel->outgoing_.empty() ? 0 : POLLOUT))});
  }
  const auto before = Clock::now();
  const auto has_buffered = [](const Channel* channel) { return channel->socket_.has_buffered(); };
  poll_for(entries, std::ranges::any_of(channels, has_buffered) ? 0 : std::min(kTickSeconds, interval));
  if (entries[0].revents != 0) waker.reset();
  // After Ctrl-Z or a suspend, it was this process that stood still, so peers must not be blamed for the silence.
  const bool was_stopped = seconds_since(before) > timeout / 2;
  for (std::size_t index = 0; Channel* channel : channels) {
    const short events = entries[++index].revents;
    channel->readable_ = (events & ~POLLOUT) != 0 || has_buffered(channel);
    if ((events & POLLOUT) != 0) channel->flush();
    if (was_stopped) channel->heard_ = Clock::now();
  }
}

}  // namespace covey::net
