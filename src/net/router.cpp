#include "net/router.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "kernels/reduce.h"

namespace covey::net {
namespace {

constexpr std::size_t kMaxEarlyBytes = 8192 * kMiB;

bool is_bulk(const Link& link, const FrameHeader& header) { return !link.shares_memory() && header.bytes >= 32 * kKiB; }

bool belongs_to(const FrameHeader& header, const Operation& operation) {
  return header.context == operation.context && header.sequence == operation.sequence;
}

bool answers(const FrameHeader& header, const Transfer& transfer) {
  return header.tag == transfer.tag && belongs_to(header, *transfer.operation);
}

FrameHeader header_for(FrameKind kind, std::uint32_t generation, const Operation& operation) {
  return {.kind = kind,
          .generation = generation,
          .context = operation.context,
          .sequence = operation.sequence,
          .call = operation.call};
}

void check_length(const FrameHeader& header, const Transfer& transfer) {
  if (header.bytes != transfer.bytes) fail("a frame of ", header.bytes, " bytes where ", transfer.bytes, " were due");
}

}  // namespace

Router::Router(int rank, std::uint32_t generation, std::vector<std::unique_ptr<Link>> links,
               std::vector<std::string> names)
    : rank_(rank), generation_(generation), names_(std::move(names)), peers_(links.size()) {
  for (std::size_t peer = 0; peer < links.size(); ++peer) peers_[peer].link = std::move(links[peer]);
}

void Router::start(const std::shared_ptr<Operation>& operation) {
  for (int rank = 0; early_bytes_ > 0 && rank < std::ssize(peers_); ++rank) {
    for (const Early& early : peers_[rank].early) check_agreement(rank, early.header, *operation);
  }
  operation->start(*this);
  if (!operation->done) operations_.push_back(operation);
}

void Router::send(int peer, const Transfer& transfer) {
  FrameHeader header = header_for(FrameKind::message, generation_, *transfer.operation);
  header.tag = transfer.tag;
  header.bytes = transfer.bytes;
  Peer& target = peers_[peer];
  target.bytes_sent += sizeof header + header.bytes;
  if (target.outgoing.empty() && target.link->write(header, transfer.data)) {
    finished_.push_back(transfer);
  } else {
    target.outgoing.push_back({.header = header, .transfer = transfer});
  }
}

void Router::receive(int peer, const Transfer& transfer) {
  auto& early = peers_[peer].early;
  const auto found = std::ranges::find_if(early, [&](const Early& frame) { return answers(frame.header, transfer); });
  if (found == early.end()) return peers_[peer].posted.push_back(transfer);
  check_length(found->header, transfer);
  deliver(transfer, found->payload.data());
  early_bytes_ -= sizeof(Early) + transfer.bytes;
  early.erase(found);
}

void Router::put(int peer, std::uint64_t window, std::size_t offset, std::span<const std::byte> bytes) {
  for (std::size_t at = 0; at < bytes.size(); at += kMaxPayload) {
    const FrameHeader header{.kind = FrameKind::put,
                             .generation = generation_,
                             .context = window,
                             .tag = offset + at,
                             .bytes = std::min(kMaxPayload, bytes.size() - at)};
    peers_[peer].bytes_sent += sizeof header + header.bytes;
    peers_[peer].outgoing.push_back({.header = header, .transfer = {.data = const_cast<std::byte*>(&bytes[at])}});
  }
}

void Router::open_window(std::uint64_t id, std::shared_ptr<Memory> window) { windows_[id] = std::move(window); }

void Router::close_window(std::uint64_t id) {
  windows_.erase(id);
  const auto cancelled = [&](const Outgoing& frame) {
    return frame.header.kind == FrameKind::put && frame.header.context == id;
  };
  for (Peer& peer : peers_) {
    if (peer.outgoing.empty()) continue;
    peer.outgoing.erase(std::remove_if(peer.outgoing.begin() + 1, peer.outgoing.end(), cancelled), peer.outgoing.end());
    // The head may be partly written, so it must go out whole.
    if (Outgoing& head = peer.outgoing.front(); cancelled(head) && head.copy.empty()) {
      head.copy.assign(head.transfer.data, head.transfer.data + head.header.bytes);
      head.transfer.data = head.copy.data();
    }
  }
}

bool Router::pump(bool drain) {
  bool moved = advance_operations();
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    Peer& peer = peers_[rank];
    if (!peer.link) continue;
    if (!peer.outgoing.empty()) moved |= write_one(peer);
    try {
      if (wants_to_read(peer, drain)) moved |= read_one(rank, drain);
    } catch (const MismatchError&) {
      throw;
    } catch (const Error& error) {
      throw PeerError(cat(names_[rank], " sent ", error.what()));
    }
  }
  return advance_operations() || moved;
}

bool Router::advance_operations() {
  if (finished_.empty()) return false;
  // The loop uses an index, because an operation may finish further transfers from within on_transfer().
  std::size_t next = 0;
  while (next < finished_.size()) {
    const Transfer transfer = finished_[next++];
    transfer.operation->on_transfer(*this, transfer.lane);
  }
  transfers_finished_ += finished_.size();
  finished_.clear();
  std::erase_if(operations_, [](const auto& operation) { return operation->done; });
  return true;
}

bool Router::wants_to_read(const Peer& peer, bool drain) const {
  const bool may_get_puts = !windows_.empty() && !peer.link->shares_memory() && !peer.unclaimed_head;
  return drain || !peer.posted.empty() || peer.landing || may_get_puts;
}

bool Router::write_one(Peer& peer) {
  const Outgoing& next = peer.outgoing.front();
  if (!peer.link->write(next.header, next.transfer.data)) {
    // Only an operation can be kept waiting by a link that has ended.
    if (!peer.link->ended() || next.transfer.operation != nullptr) return false;
  } else if (next.transfer.operation != nullptr) {
    finished_.push_back(next.transfer);
  }
  peer.outgoing.pop_front();
  return true;
}

bool Router::read_one(int rank, bool drain) {
  Peer& peer = peers_[rank];
  const FrameHeader* header = peer.link->peek();
  if (header == nullptr) return false;
  last_came_in_bulk_ = is_bulk(*peer.link, *header);
  if (!peer.landing) peer.landing = choose_landing(rank, *header, drain);
  peer.unclaimed_head = !peer.landing;
  if (!peer.landing) return false;
  const auto payload = peer.link->payload(peer.landing->into);
  if (!payload) return false;

  if (header->kind != FrameKind::put) {
    auto transfer = peer.landing->transfer;
    if (!transfer) transfer = claim(rank, *header);  // The receive may have been posted while the payload came.
    if (transfer) {
      deliver(*transfer, *payload);
    } else if (header->kind == FrameKind::message) {
      keep_aside(rank, *header, *payload);
    }
  }
  peer.landing.reset();
  peer.link->pop();
  return true;
}

std::optional<Router::Landing> Router::choose_landing(int rank, const FrameHeader& header, bool drain) {
  if (header.generation != generation_) fail("a frame of generation ", header.generation, " in ", generation_);
  if (header.kind > FrameKind::put) fail("a frame of unknown kind");
  if (header.kind == FrameKind::put) {
    const auto found = windows_.find(header.context);
    if (found == windows_.end()) return Landing{};  // Closed while the put was under way.
    const auto& window = found->second;
    if (header.tag > window->size() || header.bytes > window->size() - header.tag) fail("a put outside its window");
    return Landing{.into = window->data() + header.tag, .window = window};
  }
  if (const auto transfer = claim(rank, header)) {
    return Landing{.into = transfer->reduce ? nullptr : transfer->data, .transfer = transfer};
  }
  if (drain || header.kind == FrameKind::probe || !peers_[rank].posted.empty()) return Landing{};
  return std::nullopt;
}

std::optional<Transfer> Router::claim(int rank, const FrameHeader& header) {
  for (const auto& operation : operations_) check_agreement(rank, header, *operation);
  auto& posted = peers_[rank].posted;
  const auto found = std::ranges::find_if(posted, [&](const Transfer& transfer) { return answers(header, transfer); });
  if (found == posted.end() || header.kind != FrameKind::message) return std::nullopt;
  const Transfer transfer = *found;
  posted.erase(found);
  check_length(header, transfer);
  return transfer;
}

void Router::keep_aside(int rank, const FrameHeader& header, const std::byte* payload) {
  early_bytes_ += sizeof(Early) + header.bytes;
  if (early_bytes_ > kMaxEarlyBytes) fail("more than ", kMaxEarlyBytes, " bytes that this rank has not asked for");
  peers_[rank].early.push_back({header, {payload, payload + header.bytes}});
}

void Router::deliver(const Transfer& transfer, const std::byte* payload) {
  const Call& call = transfer.operation->call;
  if (transfer.reduce) {
    kernels::reduce(call.dtype, call.op, transfer.data, payload, transfer.bytes / size_of(call.dtype));
  } else if (payload != transfer.data && transfer.bytes > 0) {
    kernels::copy(transfer.data, payload, transfer.bytes);
  }
  finished_.push_back(transfer);
}

void Router::check_agreement(int rank, const FrameHeader& header, const Operation& operation) const {
  if (!belongs_to(header, operation) || header.call == operation.call) return;
  const std::string ours = describe(operation.call);
  const std::string theirs = describe(header.call);
  std::string_view hint;
  if (ours == theirs) {
    hint = " with another algorithm or model";
  } else if (operation.call.kind == Call::Kind::split_layer || header.call.kind == Call::Kind::split_layer) {
    hint =
        "; with split layers, every rank must run every forward and backward pass, if need be on no rows, "
        "and make the same use of what lies between a pair";
  } else if (operation.call.kind == Call::Kind::step || header.call.kind == Call::Kind::step) {
    hint =
        "; every rank must make the same calls, Mean.compute() among them, and one that runs out of batches first must "
        "call the optimizer's join()";
  }
  throw MismatchError(
      cat("ranks disagree: ", names_[rank_], " called ", ours, " but ", names_[rank], " called ", theirs, hint));
}

void Router::probe() {
  for (const auto& operation : operations_) {
    const std::vector<int> members = operation->members();
    const auto position = static_cast<std::size_t>(std::ranges::find(members, rank_) - members.begin());
    Peer& next = peers_[members[(position + 1) % members.size()]];
    if (next.link && next.outgoing.empty()) {
      next.outgoing.push_back({.header = header_for(FrameKind::probe, generation_, *operation)});
    }
  }
}

void Router::clear() {
  for (Peer& peer : peers_) {
    peer.outgoing.clear();
    peer.posted.clear();
    peer.early.clear();
    peer.landing.reset();
  }
  operations_.clear();
  finished_.clear();
  windows_.clear();
}

void Router::finish_writing() {
  for (const Peer& peer : peers_) {
    if (peer.link) peer.link->finish_writing();
  }
}

bool Router::arm(bool drain, std::vector<pollfd>& entries) {
  entries.assign(peers_.size(), {.fd = -1});
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    Peer& peer = peers_[rank];
    if (!peer.link || peer.link->ended()) continue;
    const bool to_read = wants_to_read(peer, drain);
    if (!to_read && peer.outgoing.empty()) continue;
    const auto entry = peer.link->arm(to_read, !peer.outgoing.empty());
    entries[rank] = entry.value_or(pollfd{.fd = 0});
    if (!entry) return false;
  }
  return true;
}

void Router::disarm(std::span<const pollfd> entries) {
  for (std::size_t rank = 0; rank < peers_.size(); ++rank) {
    if (entries[rank].fd >= 0) peers_[rank].link->disarm(entries[rank].revents);
  }
}

bool Router::has_work() const {
  return !operations_.empty() || std::ranges::any_of(peers_, [&](const Peer& peer) {
    return peer.link && (!peer.outgoing.empty() || (!peer.link->ended() && wants_to_read(peer, false)));
  });
}

bool Router::moves_bulk() const {
  return last_came_in_bulk_ || std::ranges::any_of(peers_, [](const Peer& peer) {
           return !peer.outgoing.empty() && is_bulk(*peer.link, peer.outgoing.front().header);
         });
}

bool Router::waits_for(int peer) const {
  const Peer& other = peers_[peer];
  return !other.posted.empty() || (other.landing && other.landing->transfer) ||
         std::ranges::any_of(other.outgoing, [](const Outgoing& frame) { return frame.transfer.operation != nullptr; });
}

}  // namespace covey::net
