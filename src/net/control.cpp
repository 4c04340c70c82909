#include "net/control.h"

#include <fcntl.h>

#include <array>

#include "base/bytes.h"
#include "base/parallel.h"

namespace covey::net {
namespace {

constexpr std::size_t kPrefixBytes = sizeof(Notice) + sizeof(std::uint32_t);
constexpr std::size_t kMaxQueuedNotices = 4096;

}  // namespace

Control::Control(std::vector<Socket> sockets, double timeout) : timeout_(timeout), peers_(sockets.size()) {
  for (std::size_t rank = 0; rank < sockets.size(); ++rank) {
    peers_[rank].watched = static_cast<bool>(sockets[rank]);
    peers_[rank].socket = std::move(sockets[rank]);
    peers_[rank].heard = Clock::now();
  }
}

void Control::start(Listener listener) {
  listener_ = std::move(listener);
  thread_ = start_background_thread([this] { run(); });
}

void Control::stop() {
  stopping_ = true;
  waker_.wake();
  if (thread_.joinable()) thread_.join();
  for (const Peer& peer : peers_) peer.socket.finish_writing();
}

void Control::send(int peer, Notice notice, std::string_view payload, int descriptor) {
  Peer& target = peers_[peer];
  const std::scoped_lock lock(mutex_);
  // A peer with this many unread notices is about to be reported as silent, so more can be dropped.
  if (!target.watched || target.outgoing.size() >= kMaxQueuedNotices) return;
  target.outgoing.push_back({.bytes = Writer().put(notice).put_text(payload.substr(0, kMaxNoticeBytes)).bytes(),
                             .descriptor = Fd(descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, 0))});
  flush(target);
  if (!target.outgoing.empty()) waker_.wake();
}

void Control::send_to_all(Notice notice, std::string_view payload) {
  for (int peer = 0; peer < std::ssize(peers_); ++peer) send(peer, notice, payload);
}

void Control::flush(Peer& peer) {
  while (!peer.outgoing.empty()) {
    Outgoing& next = peer.outgoing.front();
    const auto sent = peer.socket.send_some(std::string_view(next.bytes).substr(next.sent), {}, next.descriptor.get());
    // The reading side reports a closed connection, after it has delivered the notices that came before.
    if (!sent) return peer.outgoing.clear();
    if (*sent == 0) return;
    next.descriptor.close();
    next.sent += *sent;
    if (next.sent == next.bytes.size()) peer.outgoing.pop_front();
  }
}

void Control::run() {
  const double interval = std::min(1.0, timeout_ / 10);
  Deadline next_beat(0);
  std::vector<pollfd> entries(peers_.size() + 1, waker_.entry());
  while (!stopping_) {
    if (next_beat.passed()) {
      beat();
      next_beat = Deadline(interval);
    }
    {
      const std::scoped_lock lock(mutex_);
      for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
        Peer& peer = peers_[rank];
        flush(peer);
        entries[rank] = {.fd = peer.watched ? peer.socket.fd() : -1,
                         .events = static_cast<short>(POLLIN | (peer.outgoing.empty() ? 0 : POLLOUT))};
      }
    }
    const auto before = Clock::now();
    poll_for(entries, next_beat.seconds_left());
    waker_.reset();
    // After Ctrl-Z or a suspend, it was this process that stood still, so peers must not be blamed for the silence.
    const bool was_stopped = seconds_since(before) > timeout_ / 2;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      if (was_stopped) peer.heard = Clock::now();
      if (entries[rank].revents != 0) read(rank);
      while (peer.watched && peer.socket.has_buffered()) read(rank);
      if (peer.watched && seconds_since(peer.heard) > timeout_ - interval) {
        listener_.on_silent(rank);
        peer.watched = false;
      }
    }
  }
}

void Control::beat() { send_to_all(Notice::heartbeat, inside_call_.load(std::memory_order_relaxed) ? "1" : "0"); }

void Control::read(int rank) {
  Peer& peer = peers_[rank];
  std::array<char, 64 * kKiB> block;
  const auto received = peer.socket.receive_some(block.data(), block.size(), &peer.descriptors);
  try {
    if (!received) fail("closed");
    if (*received == 0) return;
    peer.heard = Clock::now();
    peer.incoming.append(block.data(), *received);
    hand_over(rank);
  } catch (const Error&) {  // A peer that breaks the format is as good as gone.
    peer.watched = false;
    listener_.on_closed(rank);
  }
}

void Control::hand_over(int rank) {
  Peer& peer = peers_[rank];
  while (peer.incoming.size() >= kPrefixBytes) {
    Reader reader(peer.incoming);
    const auto notice = reader.get<Notice>();
    const auto size = reader.get<std::uint32_t>();
    if (size > kMaxNoticeBytes) fail("a control message of ", size, " bytes; the limit is ", kMaxNoticeBytes);
    if (reader.rest().size() < size) return;
    const std::string_view payload = reader.get_raw(size);
    Fd descriptor;
    if (notice == Notice::memory && !peer.descriptors.empty()) {
      descriptor = std::move(peer.descriptors.front());
      peer.descriptors.pop_front();
    }
    if (notice == Notice::heartbeat) {
      peer.inside_call = payload == "1";
    } else {
      listener_.on_notice(rank, notice, payload, std::move(descriptor));
    }
    peer.incoming.erase(0, kPrefixBytes + size);
  }
}

}  // namespace covey::net
