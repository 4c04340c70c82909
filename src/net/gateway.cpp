#include "net/gateway.h"

#include <system_error>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/log.h"
#include "base/parallel.h"
#include "net/doors.h"
#include "net/relay.h"

// A connection between gateways begins with a Request. `line` and `connect` are answered with a problem or none.
// On a line, the dialled end then sends tickets to call back with, or empty heartbeats, and the other echoes them.
// That one says farewell if it only needs the line no more, so a line that just closes means that its gateway has gone.
namespace covey::net {
namespace {

constexpr double kDialSeconds = 1.5;  // It allows for one lost packet.
constexpr double kStaggerSeconds = 0.25;
constexpr double kSettleSeconds = 4;
constexpr double kBeatSeconds = 1;
constexpr double kSilenceSeconds = 5;
constexpr double kLongestWait = 30;
constexpr double kHangUpSeconds =
    30;  // A host that is no peer may have come back by then, with no reason to dial here.
constexpr std::size_t kMaxEndpoints = 8;
constexpr std::size_t kMaxThreads = 8192;
constexpr std::string_view kFarewell = "farewell";
constexpr Hello kHello{.purpose = Purpose::gateway};

std::string words_for(int error) { return std::generic_category().message(error); }

bool is_of_this_user(const Socket& socket) {
  ucred user{};
  socklen_t length = sizeof user;
  return getsockopt(socket.fd(), SOL_SOCKET, SO_PEERCRED, &user, &length) == 0 && user.uid == geteuid();
}

Deadline within_limit(double seconds) { return Deadline(seconds > 0 ? std::min(seconds, kLongestWait) : 0); }

void answer(const Socket& socket, std::string_view problem) {
  socket.send_message(problem.substr(0, kMaxGatewayMessageBytes), Deadline(kSilenceSeconds));
}

}  // namespace

struct Gateway::Request {
  enum class Kind : std::uint8_t { line, call_back, connect };

  Kind kind = Kind::line;
  std::string from;     // The gateway that began it.
  std::string subject;  // The gateway that is wanted, or the ticket of a call back.
  std::string via;      // The gateway that is asked. Another network's private address may lead to the wrong one.
  int port = 0;
  double seconds = 0;
  bool is_relayed = false;

  void send(const Socket& socket, Deadline deadline) const {
    Writer writer;
    writer.put(kind).put_text(from).put_text(subject).put_text(via).put(port).put(deadline.seconds_left());
    socket.send_message(writer.put<std::uint8_t>(is_relayed).bytes(), deadline);
  }

  void ask(const Socket& socket, Deadline deadline) const {
    send(socket, deadline);
    if (const std::string problem = socket.receive_message(kMaxGatewayMessageBytes, deadline); !problem.empty())
      throw ConnectionError(problem);
  }

  static Request decode(std::string_view bytes) {
    Reader reader(bytes);
    return {reader.get<Kind>(),
            reader.get_text(),
            reader.get_text(),
            reader.get_text(),
            reader.get<int>(),
            reader.get<double>(),
            reader.get<std::uint8_t>() != 0};
  }
};

Gateway::Dialling Gateway::Contact::dialling() const {
  const bool is_trying = problems.size() < peer.endpoints.size() && seconds_since(since) < kSettleSeconds;
  if (!endpoint_of_line.empty() || is_trying) return {.endpoint = endpoint_of_line};
  std::vector<std::string> tried;
  for (std::size_t index = 0; const std::string& endpoint : peer.endpoints) {
    tried.push_back(cat(endpoint, " (", problems.contains(index) ? problems.at(index) : "no answer", ")"));
    ++index;
  }
  return {.problem = cat(peer.name, " accepts no connection at ", join(tried))};
}

Gateway::Gateway(std::string address, Secret secret) : address_(std::move(address)), secret_(std::move(secret)) {
  const auto listener = std::make_shared<Socket>(Socket::listen(request_address_of(address_)));
  if (!*listener) fail("this host's gateway is running already");
  in_background([this, listener] {
    while (!stopping_) try {
        Socket process = listener->wait_readable(Deadline(0.1)) ? listener->accept() : Socket();
        if (process && is_of_this_user(process)) in_background(std::move(process), &Gateway::serve_process);
      } catch (const Error& error) {
        log("the gateway: ", error.what());
        pause(1);
      }
  });
}

Gateway::~Gateway() {
  {
    const std::scoped_lock lock(mutex_, starting_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (Thread& one : threads_) one.thread.join();
}

void Gateway::listen(PortRange ports) {
  std::vector<Socket> listeners = listen_for_peers(false, ports, "");
  if (listeners.empty()) listeners = listen_for_peers(false, {}, "");
  port_ = listeners.at(0).local_address().port();
  in_background([this, acceptor = std::make_shared<Acceptor>(std::move(listeners), secret_, kHello)] {
    while (!stopping_) try {
        auto caller = acceptor->next(Deadline(0.1), {});
        if (caller && caller->hello.purpose == Purpose::gateway) admit(std::move(caller->socket));
      } catch (const Error& error) {
        log("the gateway on port ", port(), ": ", error.what());
        pause(1);
      }
  });
}

void Gateway::admit(Socket caller) { in_background(std::move(caller), &Gateway::serve_peer); }

void Gateway::in_background(std::function<void()> body) {
  const std::scoped_lock lock(starting_);
  if (stopping_) return;
  threads_.remove_if([](Thread& one) { return one.has_ended && (one.thread.join(), true); });
  if (threads_.size() >= kMaxThreads) return;
  Thread& own = threads_.emplace_back();
  own.thread = start_background_thread([&own, body = std::move(body)]() mutable {
    try {
      std::exchange(body, {})();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the other end sees its connection close.
    }
    own.has_ended = true;
  });
}

void Gateway::in_background(Socket socket, void (Gateway::*serve)(Socket)) {
  in_background([this, serve, own = std::make_shared<Socket>(std::move(socket))] { (this->*serve)(std::move(*own)); });
}

// Returns false if there is no reason to go on.
bool Gateway::pause(double seconds, const Contact* contact) {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, Seconds(seconds),
                            [&] { return stopping_ || (contact != nullptr && contact->is_dropped); });
}

std::string Gateway::next_message(const Socket& socket, double seconds) const {
  const auto heed_stop = [&] {
    if (stopping_) fail("the gateway stops");
  };
  if (!socket.wait_readable(Deadline(seconds), heed_stop)) throw ConnectionError(words_for(ETIMEDOUT));
  return socket.receive_message(kMaxGatewayMessageBytes, Deadline(seconds));
}

void Gateway::set_peers(const std::vector<Peer>& peers) {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, std::shared_ptr<Contact>> earlier = std::exchange(contacts_, {});
  for (Peer peer : peers) {
    if (peer.address == address_ || contacts_.contains(peer.address)) continue;
    peer.endpoints.resize(std::min(peer.endpoints.size(), kMaxEndpoints));
    if (const auto old = earlier.find(peer.address); old != earlier.end() && old->second->peer == peer) {
      contacts_.insert(earlier.extract(old));
      continue;
    }
    const auto contact = contacts_[peer.address] = std::make_shared<Contact>(Contact{.peer = peer});
    for (std::size_t index = 0; index < peer.endpoints.size(); ++index)
      in_background([this, contact, index] { keep_line(*contact, index); });
  }
  for (const auto& [address, contact] : earlier) contact->is_dropped = true;
  changed_.notify_all();
}

std::map<std::string, Gateway::Dialling> Gateway::diallings() const {
  const std::scoped_lock lock(mutex_);
  std::map<std::string, Dialling> all;
  for (const auto& [address, contact] : contacts_) all[address] = contact->dialling();
  return all;
}

bool Gateway::is_settled() const {
  return std::ranges::none_of(
      diallings(), [](const auto& one) { return one.second.endpoint.empty() && one.second.problem.empty(); });
}

// Each endpoint has a thread, since one that a firewall guards is slow to fail. The better ones get a head start.
void Gateway::keep_line(Contact& contact, std::size_t index) {
  const std::string& text = contact.peer.endpoints[index];
  const auto take_turn = [&](const Address* answered) {
    const std::scoped_lock lock(mutex_);
    if (!contact.endpoint_of_line.empty()) return false;
    if (answered == nullptr) return true;
    contact.endpoint_of_line = text;
    contact.last_answered = *answered;
    contact.problems.clear();
    changed_.notify_all();
    return true;
  };
  const auto note = [&](const Error& error) {
    const std::scoped_lock lock(mutex_);
    contact.problems[index] = error.what();
    if (contact.endpoint_of_line == text) contact.endpoint_of_line.clear();
    changed_.notify_all();
  };
  const double head_start = kStaggerSeconds * static_cast<double>(index);
  for (bool is_first = true; pause(is_first ? head_start : kBeatSeconds, &contact); is_first = false) try {
      const Endpoint endpoint = parse_endpoint(text, "a host's address");
      for (const Address& address : take_turn(nullptr) ? resolve(endpoint.host, endpoint.port) : std::vector<Address>())
        try {
          const Deadline deadline(kDialSeconds);
          const Socket line = dial(address, secret_, kHello, deadline);
          Request{.kind = Request::Kind::line, .from = address_, .via = contact.peer.address}.ask(line, deadline);
          if (take_turn(&address)) hold_line(contact, line, address);
          break;
        } catch (const Error& error) {
          note(error);
        }
    } catch (const Error& error) {
      note(error);
    }
}

void Gateway::hold_line(Contact& contact, const Socket& line, const Address& address) {
  answer(line, "");  // Of several connections that got through at once, only this one is the line.
  while (pause(0, &contact)) {
    const std::string ticket = next_message(line, kSilenceSeconds);
    if (ticket.empty()) {
      answer(line, "");
      continue;
    }
    in_background([this, address, ticket, peer = contact.peer.address] {
      const Deadline deadline(kSilenceSeconds);
      Socket socket = dial(address, secret_, kHello, deadline);
      Request{.kind = Request::Kind::call_back, .subject = ticket, .via = peer}.send(socket, deadline);
      serve_peer(std::move(socket));
    });
  }
  if (!stopping_) answer(line, kFarewell);
}

void Gateway::serve_line(Socket socket, const std::string& caller) {
  answer(socket, "");
  next_message(socket, kSilenceSeconds);
  const auto line = std::make_shared<Line>(std::move(socket));
  {
    const std::scoped_lock lock(mutex_);
    lines_in_[caller] = line;
    hung_up_.erase(caller);
  }
  changed_.notify_all();
  bool is_hung_up = false;
  try {
    while (!stopping_) {
      if (!line->socket.wait_readable(Deadline(kBeatSeconds))) {
        const std::scoped_lock lock(line->writing);
        answer(line->socket, "");
      }
      if (next_message(line->socket, kSilenceSeconds) == kFarewell) break;
    }
  } catch (const Error& error) {
    is_hung_up = error.what() == words_for(ECONNRESET);
  }
  const std::scoped_lock lock(mutex_);
  if (const auto own = lines_in_.find(caller); own != lines_in_.end() && own->second == line) {
    lines_in_.erase(own);
    // A relay may have no part in the job, and so need not know the caller as a peer.
    std::erase_if(hung_up_, [&](const auto& entry) { return !has_hung_up(entry.first); });
    if (is_hung_up) hung_up_[caller] = Clock::now();
    line->is_hung_up = is_hung_up;
    changed_.notify_all();
  }
}

void Gateway::serve_process(Socket process) {  // NOLINT(performance-unnecessary-value-param): as serve_peer().
  const std::string message = next_message(process, kSilenceSeconds);
  Reader reader(message);
  const Request request{
      .kind = Request::Kind::connect, .from = address_, .subject = reader.get_text(), .port = reader.get<int>()};
  const Deadline deadline = within_limit(reader.get<double>());
  std::string problem;
  for (const std::string& next : ways_to(request.subject, deadline)) {
    Socket connection;
    try {
      connection = connect(next, request, deadline);
    } catch (const Error& error) {
      problem = error.what();
      if (problem == words_for(ECONNREFUSED)) break;
      continue;
    }
    answer(process, "");
    return pass_connection(process, connection, next != request.subject, Deadline(kSilenceSeconds));
  }
  answer(process, problem);
}

void Gateway::serve_peer(Socket caller) {
  const Request request = Request::decode(next_message(caller, kSilenceSeconds));
  if (request.via != address_) return answer(caller, "that is another host");
  if (request.kind == Request::Kind::line) return serve_line(std::move(caller), request.from);
  if (request.kind == Request::Kind::connect) return serve_connect(caller, request);
  const std::scoped_lock lock(mutex_);
  if (call_backs_.contains(request.subject)) call_backs_[request.subject] = std::move(caller);
  changed_.notify_all();
}

void Gateway::serve_connect(const Socket& caller, const Request& request) {
  const bool is_for_here = request.subject == address_;
  const Deadline deadline = within_limit(request.seconds);
  Socket onward;
  try {
    onward = is_for_here ? find_door(address_, request.port) : connect(request.subject, request, deadline);
  } catch (const Error& error) {
    return answer(caller, error.what());
  }
  answer(caller, "");
  is_for_here ? pass_connection(onward, caller, request.is_relayed, deadline) : relay(caller, onward, stopping_);
}

// Asks the gateway `next` for the connection that `request` describes.
Socket Gateway::connect(const std::string& next, Request request, Deadline deadline) {
  Socket socket;
  try {
    socket = call(next, deadline);
  } catch (const Error& error) {
    throw ConnectionError(cat(next == request.subject ? "" : "a relay: ", error.what()));
  }
  request.via = next;
  request.is_relayed = request.from != address_;
  request.ask(socket, deadline);
  return socket;
}

// Returns a connection on which that peer awaits a request.
Socket Gateway::call(const std::string& peer, Deadline deadline) {
  if (peer == address_) return dial(resolve(kLoopback, port_).front(), secret_, kHello, deadline);
  std::unique_lock lock(mutex_);
  const Contact contact = contacts_.contains(peer) ? *contacts_.at(peer) : Contact();
  const std::shared_ptr<Line> line = lines_in_.contains(peer) ? lines_in_.at(peer) : nullptr;
  const bool has_gone = has_hung_up(peer);
  lock.unlock();
  if (line && contact.endpoint_of_line.empty()) return have_call_back(*line, deadline);
  if (contact.last_answered) return dial(*contact.last_answered, secret_, kHello, deadline);
  // A host's workers end with its gateway, and an elastic job knows the dead by this error.
  if (has_gone) throw ConnectionError(words_for(ECONNREFUSED));
  if (contact.peer.address.empty()) throw ConnectionError("that host is not among the job's");
  const std::string problem = contact.dialling().problem;
  throw ConnectionError(problem.empty() ? words_for(ETIMEDOUT)
                                        : problem + ", and no other host can relay; let that TCP port in there");
}

Socket Gateway::have_call_back(Line& line, Deadline deadline) {
  const std::string ticket = random_bytes(16);
  std::unique_lock lock(mutex_);
  const Socket& awaited = call_backs_[ticket];
  lock.unlock();
  try {
    const std::scoped_lock writing(line.writing);
    line.socket.send_message(ticket, deadline);
  } catch (const ConnectionError&) {
    deadline = Deadline(std::min(deadline.seconds_left(), 0.1));  // The line's own thread is about to say why.
  }
  lock.lock();
  changed_.wait_for(lock, Seconds(deadline.seconds_left()), [&] { return awaited || line.is_hung_up || stopping_; });
  Socket socket = std::move(call_backs_.extract(ticket).mapped());
  if (!socket) throw ConnectionError(line.is_hung_up ? words_for(ECONNREFUSED) : "that host does not call back");
  return socket;
}

bool Gateway::has_line(const std::string& peer) const {
  return lines_in_.contains(peer) || (contacts_.contains(peer) && !contacts_.at(peer)->endpoint_of_line.empty());
}

bool Gateway::has_hung_up(const std::string& peer) const {
  return hung_up_.contains(peer) && (contacts_.contains(peer) || seconds_since(hung_up_.at(peer)) < kHangUpSeconds);
}

// Returns the gateways to ask in turn. A relay is slower, so a peer that is new first gets time to dial or be dialled.
std::vector<std::string> Gateway::ways_to(const std::string& peer, Deadline deadline) {
  constexpr std::size_t kMaxRelays = 4;
  std::unique_lock lock(mutex_);
  const auto is_new = [&] {
    return contacts_.contains(peer) && seconds_since(contacts_.at(peer)->since) < kDialSeconds;
  };
  while (!has_line(peer) && is_new() && !deadline.passed()) changed_.wait_for(lock, Seconds(0.05));
  if (peer == address_ || has_line(peer)) return {peer};
  // A peer that has gone says so at once, and one that is cut off takes all the time.
  const auto refuses = [](const auto& problem) { return problem.second == words_for(ECONNREFUSED); };
  const Contact* const contact = contacts_.contains(peer) ? contacts_.at(peer).get() : nullptr;
  if (contact != nullptr && contact->last_answered ? std::ranges::any_of(contact->problems, refuses)
                                                   : has_hung_up(peer))
    return {peer};
  std::vector<std::string> ways;
  for (const auto& [address, other] : contacts_) {
    if (has_line(address)) ways.push_back(address);
  }
  // A host that this one can dial is the likeliest to be open to the peer too.
  std::ranges::stable_partition(ways,
                                [&](const std::string& one) { return !contacts_.at(one)->endpoint_of_line.empty(); });
  ways.resize(std::min(ways.size(), kMaxRelays));
  ways.push_back(peer);
  return ways;
}

}  // namespace covey::net
