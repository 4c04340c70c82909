#include "server/client.h"

#include "base/log.h"
#include "base/parallel.h"
#include "net/doors.h"
#include "net/handshake.h"
#include "server/server.h"

namespace covey::server {
namespace {

constexpr double kTickSeconds = 0.1;

std::vector<net::Address> addresses_of(const Endpoint& server, const std::string& key) {
  std::vector<net::Address> addresses = net::resolve(server.host, server.port);
  const bool is_here = std::ranges::any_of(addresses, [own = net::announced_addresses()](const net::Address& address) {
    return address.is_loopback() || std::ranges::count(own, address.host()) > 0;
  });
  if (key.empty() && !is_here) throw net::RefusedError(cat("a job across hosts needs a key: ", net::kKeyAdvice));
  if (key.empty()) addresses = net::resolve(net::kLoopback, server.port);
  if (is_here && server.may_be_local) addresses.insert(addresses.begin(), Server::local_address(server.port));
  return addresses;
}

net::Socket dial(net::ProgressEngine& engine, const Endpoint& server, bool shares_fate) {
  const net::ProgressEngine::Settings& settings = engine.settings();
  const std::string who = engine.name(engine.rank());
  const Deadline deadline(settings.start_timeout);
  Deadline next_log(10);
  for (double pause = 1e-3;; pause = std::min(2 * pause, kTickSeconds)) {
    std::string problem;
    try {
      for (const net::Address& address : addresses_of(server, settings.key)) try {
          return net::dial(address, {settings.key, settings.tls}, {.purpose = net::Purpose::server},
                           Deadline(std::min(5.0, settings.timeout)));
        } catch (const net::ConnectionError& error) {
          if (address.family() != AF_UNIX)
            problem += cat(problem.empty() ? "" : ", ", address.text(), " (", error.what(), ")");
        }
    } catch (const net::RefusedError& error) {
      fail(who, " cannot use ", server.name, ": ", error.what());
    } catch (const Error& error) {  // A name may not resolve until its host is up.
      problem = error.what();
    }
    problem = cat(who, " cannot reach ", server.name, "; tried ", problem);
    if (deadline.passed()) throw PeerError(problem);
    if (next_log.passed()) {
      log(problem, "; trying on");
      next_log = Deadline(60);
    }
    engine.heed_interrupt();
    if (shares_fate) engine.check("a call to a server");
    std::this_thread::sleep_for(Seconds(pause));
  }
}

}  // namespace

Client::Client(net::ProgressEngine& engine, std::span<const Endpoint> servers, bool shares_fate)
    : engine_(engine), shares_fate_(shares_fate) {
  for (const Endpoint& server : servers)
    peers_.push_back({server.name, net::Channel(dial(engine, server, shares_fate))});
  thread_ = start_background_thread([this] { run(); });
}

void Client::send(int server, Request request) {
  const auto held = lock();
  if (failure_) return;
  auto& queue = peers_[server].queues[request.lane];
  ++unfinished_[request.lane];
  queue.push_back(std::move(request));
  if (queue.size() == 1) waker_.wake();
}

std::vector<Message> Client::ask_all(const std::function<Message(int)>& make, std::string_view during) {
  std::vector<Message> answers(size());
  int missing = size();
  for (int server = 0; server < size(); ++server) {
    send(server, {.fill = [message = make(server)] { return message; },
                  .on_answer =
                      [&, server](const Message& answer) {
                        answers[server] = answer;
                        --missing;
                      }});
  }
  wait([&] { return missing == 0; }, during);
  return answers;
}

void Client::hold_pushes(bool hold) {
  const auto held = lock();
  held_ = hold;
  if (!hold) waker_.wake();
}

void Client::set_tick(std::function<void()> tick) {
  const auto held = lock();
  tick_ = std::move(tick);
}

void Client::wait(const std::function<bool()>& done, std::string_view during, net::Meter::Cause cause) {
  for (const auto began = Clock::now();;) {
    auto held = lock();
    if (changed_.wait_for(held, Seconds(kTickSeconds), [&] { return failure_ || done(); }) && !failure_)
      return engine_.meter.add_wait(cause, began, [&] { return during; });
    held.unlock();
    try {
      engine_.heed_interrupt();
      check(during);
    } catch (...) {
      give_up("an earlier call was ended");  // The callbacks may refer to the caller's stack.
      throw;
    }
  }
}

void Client::drain(Lane lane, std::string_view during) {
  wait([&] { return unfinished_[lane] == 0; }, during);
}

void Client::check(std::string_view during) {
  auto held = lock();
  const std::optional<std::string> failure = failure_;
  held.unlock();
  if (shares_fate_ && failure) engine_.fail_through_peer(*failure);
  if (shares_fate_) engine_.check(during);
  if (!failure) return;
  if (const auto& on_failure = engine_.settings().on_peer_failure) on_failure();
  throw PeerError(cat(during, " failed on ", engine_.name(engine_.rank()), ": ", *failure));
}

void Client::give_up(const std::string& reason) {
  const auto held = lock();
  if (!failure_) failure_ = reason;
  changed_.notify_all();
  waker_.wake();
}

void Client::close(bool orderly) {
  if (!thread_.joinable()) return;
  if (engine_.is_forked_copy()) return thread_.detach();
  {
    const auto held = lock();
    orderly_ = orderly && !failure_;
    give_up("the optimizer is closed");
  }
  thread_.join();
}

void Client::run() {
  std::vector<net::Channel*> channels;
  channels.reserve(peers_.size());
  for (Peer& peer : peers_) channels.push_back(&peer.channel);
  try {
    for (Deadline next_tick(0);;) {
      // It sends to each server in turn, so that all have work from the start.
      for (bool any = true; std::exchange(any, false);) {
        for (Peer& peer : peers_) any = send_one(peer) || any;
      }
      net::Channel::attend(channels, waker_, engine_.settings().timeout);
      for (Peer& peer : peers_) listen_to(peer);
      const auto held = lock();
      if (failure_) break;
      changed_.notify_all();
      if (!tick_ || !next_tick.passed()) continue;
      tick_();
      next_tick = Deadline(kTickSeconds / 2);
    }
  } catch (const std::exception& error) {
    give_up(error.what());
  }
  auto held = lock();
  const bool orderly = orderly_;
  held.unlock();
  if (orderly) say_goodbye(channels);
  for (net::Channel* channel : channels) *channel = net::Channel({});
}

bool Client::send_one(Peer& peer) {
  if (peer.channel.queued_bytes() > 0) return false;
  auto held = lock();
  for (const Lane lane : {notes, pulls, pushes}) {
    auto& queue = peer.queues[lane];
    if (failure_ || queue.empty() || !peer.windows[lane].has_room() || (lane == pushes && held_)) continue;
    Request request = std::move(queue.front());
    queue.pop_front();
    Message message = std::exchange(request.fill, {})();
    if (request.on_answer) {
      message.head.id = ++last_id_;
      peer.windows[lane].sent(request.cost);
      peer.sent.emplace(last_id_, Sent{std::move(request), Clock::now()});
    } else {
      --unfinished_[lane];
    }
    held.unlock();
    engine_.meter.add_bytes(engine_.name(engine_.rank()), peer.name, sizeof message.head + message.text().size());
    peer.channel.send(std::move(message));
    return true;
  }
  return false;
}

void Client::listen_to(Peer& peer) {
  constexpr int kAnswersInARow = 8;
  for (int count = 0; count < kAnswersInARow; ++count) {
    std::optional<Message> message;
    try {
      message = peer.channel.receive();
      if (!message) break;
      engine_.meter.add_bytes(peer.name, engine_.name(engine_.rank()), sizeof message->head + message->text().size());
      if (kind_of(*message) == Kind::answer) on_answer(peer, *message);
    } catch (const Error& error) {
      fail(peer.name, " sent ", error.what());
    }
    if (kind_of(*message) == Kind::stop) told_to_stop_ = true;
    if (kind_of(*message) == Kind::error) fail(message->text());
  }
  const double timeout = engine_.settings().timeout;
  if (peer.channel.ended()) fail(peer.name, " has died, or its connection was reset");
  if (peer.channel.is_silent(timeout)) {
    fail(peer.name, " is frozen or cut off: ", engine_.name(engine_.rank()), " heard no heartbeat for ", timeout,
         " s (COVEY_TIMEOUT)");
  }
}

void Client::on_answer(Peer& peer, const Message& answer) {
  const auto held = lock();
  const auto node = peer.sent.extract(answer.head.id);
  if (!node) fail("an answer to no request");
  const auto& [request, at] = node.mapped();
  peer.windows[request.lane].answered(request.cost, seconds_since(at));
  if (!failure_) request.on_answer(answer);
  --unfinished_[request.lane];
}

// A socket that is closed with unread bytes drops what it has yet to send, so the servers close first.
void Client::say_goodbye(std::span<net::Channel* const> channels) {
  const double timeout = engine_.settings().timeout;
  for (net::Channel* channel : channels) channel->send(make_message(Kind::goodbye));
  const auto is_over = [&](const net::Channel* channel) { return channel->ended() || channel->is_silent(timeout); };
  try {
    for (const Deadline deadline(timeout); !std::ranges::all_of(channels, is_over) && !deadline.passed();) {
      net::Channel::attend(channels, waker_, timeout);
      for (net::Channel* channel : channels) channel->receive();
    }
  } catch (const Error& error) {
    log("a server sent ", error.what());
  }
}

}  // namespace covey::server
