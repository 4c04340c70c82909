#include "net/peer_links.h"

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "base/digest.h"
#include "net/doors.h"
#include "net/handshake.h"

namespace covey::net {
namespace {

constexpr std::size_t kMaxAddresses = 32;

struct Contact {
  std::string host;
  std::string local_name;  // Of the Unix listener; random, so it also names the job.
  bool shared_memory = false;
  std::uint16_t port = 0;
  std::vector<std::string> addresses;
};

std::string encode(const Contact& contact) {
  Writer writer;
  writer.put_text(contact.host).put_text(contact.local_name).put<std::uint8_t>(contact.shared_memory).put(contact.port);
  for (const std::string& address : contact.addresses) writer.put_text(address);
  return writer.bytes();
}

Contact decode(const Card& card) {
  Reader reader(card.bytes);
  Contact contact{.host = reader.get_text(),
                  .local_name = reader.get_text(),
                  .shared_memory = reader.get<std::uint8_t>() != 0,
                  .port = reader.get<std::uint16_t>()};
  if (!card.seen_at.empty()) contact.addresses.push_back(card.seen_at);
  while (!reader.rest().empty()) {
    if (std::string address = reader.get_text(); address != card.seen_at) contact.addresses.push_back(address);
  }
  contact.addresses = addresses_to_try(std::move(contact.addresses));
  contact.addresses.resize(std::min(contact.addresses.size(), kMaxAddresses));
  return contact;
}

// Each rank calls the lower ranks and then answers the higher ones.
class Builder {
 public:
  explicit Builder(const LinkSettings& settings)
      : settings_(settings), secret_{settings.rendezvous->key(), settings.tls}, data_(settings.size) {
    peers_.rank = settings.rank;
    peers_.generation = settings.generation;
    peers_.controls.resize(settings.size);
    peers_.links.resize(settings.size);
  }

  PeerLinks build() {
    std::vector<Socket> listeners;
    for (const Card& card : settings_.rendezvous->exchange(encode(listen(listeners))))
      contacts_.push_back(decode(card));
    if (std::ssize(contacts_) != settings_.size) fail("the rendezvous returned ", contacts_.size(), " ranks");
    for (const Contact& contact : contacts_) peers_.hosts.push_back(contact.host);
    deadline_ = Deadline(settings_.timeout);
    Acceptor acceptor(std::move(listeners), secret_, hello(Purpose::control, settings_.rank));
    for (int peer = 0; peer < settings_.rank; ++peer) call(peer);
    answer_all(acceptor);
    for_each_peer([&](int peer) { make_link(peer); });
    agree_on_islands();
    return std::move(peers_);
  }

 private:
  Contact listen(std::vector<Socket>& listeners) const {
    const bool open = !secret_.key.empty();
    listeners = listen_for_peers(!open, settings_.ports);
    if (listeners.empty())
      fail("every port of COVEY_PORTS=", settings_.ports.first, "-", settings_.ports.last, " is taken");
    const Address tcp = listeners[0].local_address();
    Contact own{.host = settings_.host,
                .local_name = "covey-" + to_hex(random_bytes(16)),
                .shared_memory = settings_.shared_memory,
                .port = static_cast<std::uint16_t>(tcp.port()),
                .addresses = open ? announced_addresses() : std::vector{tcp.host()}};
    if (own.shared_memory) listeners.push_back(Socket::listen(Address::abstract(own.local_name)));
    return own;
  }

  [[nodiscard]] Hello hello(Purpose purpose, int to) const {
    return {.purpose = purpose,
            .from = static_cast<std::uint32_t>(settings_.rank),
            .to = static_cast<std::uint32_t>(to),
            .generation = settings_.generation,
            .job = mix(1, checksum(contacts_[0].local_name))};
  }

  [[nodiscard]] std::vector<Address> candidates(int peer) const {
    const Contact& contact = contacts_[peer];
    const bool same_name = contact.host == settings_.host;
    std::vector<Address> addresses;
    if (same_name && contact.shared_memory && settings_.shared_memory) {
      addresses.push_back(Address::abstract(contact.local_name));
    }
    for (const std::string& text : contact.addresses) addresses.push_back(resolve(text, contact.port).front());
    if (same_name) addresses.push_back(resolve(kLoopback, contact.port).front());
    return addresses;
  }

  void call(int peer) {
    std::vector<std::string> tried;
    // A peer that is still calling others answers late, so a second round waits for longer.
    for (const double patience : {std::min(2.0, settings_.timeout / 4), settings_.timeout / 2}) {
      tried.clear();
      for (const Address& address : candidates(peer)) {
        if (settings_.interrupt) settings_.interrupt();
        try {
          Socket control = dial(address, secret_, hello(Purpose::control, peer), deadline_.within(patience));
          data_[peer] = dial(address, secret_, hello(Purpose::data, peer), deadline_);
          peers_.controls[peer] = std::move(control);
          return;
        } catch (const Error& error) {
          tried.push_back(cat(address.text(), " (", error.what(), ")"));
        }
      }
    }
    throw PeerError(cat(name(settings_.rank), " cannot reach ", name(peer), "; tried ", join(tried),
                        own_gateway().empty() ? cat(". ", kFirewallAdvice) : ""));
  }

  void answer_all(Acceptor& acceptor) {
    while (true) {
      std::vector<std::string> missing;
      for (int peer = settings_.rank + 1; peer < settings_.size; ++peer) {
        if (!peers_.controls[peer] || !data_[peer]) missing.push_back(name(peer));
      }
      if (missing.empty()) return;
      auto caller = acceptor.next(deadline_, settings_.interrupt);
      if (!caller) {
        throw PeerError(cat(join(missing), " did not connect to ", name(settings_.rank), " on port ",
                            contacts_[settings_.rank].port, " within ", settings_.timeout, " s"));
      }
      const std::size_t peer = caller->hello.from;
      if (peer <= static_cast<std::size_t>(settings_.rank) || peer >= data_.size()) continue;
      (caller->hello.purpose == Purpose::data ? data_ : peers_.controls)[peer] = std::move(caller->socket);
    }
  }

  void make_link(int peer) {
    Socket& socket = data_[peer];
    if (settings_.make_link) {
      peers_.links[peer] = settings_.make_link(peer);
      return;
    }
    peers_.links[peer] = socket.local_address().family() == AF_UNIX
                             ? make_shared_memory_link(std::move(socket), settings_.rank < peer, deadline_)
                             : make_tcp_link(std::move(socket));
  }

  // This is also a barrier: when it returns, every rank has all its connections.
  void agree_on_islands() {
    int island = settings_.rank;
    for_each_peer([&](int peer) {
      if (peers_.links[peer]->shares_memory()) island = std::min(island, peer);
    });
    peers_.islands.assign(settings_.size, island);
    for_each_peer([&](int peer) { peers_.controls[peer].send_all(Writer().put(island).bytes(), deadline_); });
    for_each_peer([&](int peer) {
      peers_.islands[peer] = Reader(peers_.controls[peer].receive_all(sizeof island, deadline_)).get<int>();
    });
  }

  void for_each_peer(const std::function<void(int)>& body) {
    for (int peer = 0; peer < settings_.size; ++peer) {
      try {
        if (peer != settings_.rank) body(peer);
      } catch (const ConnectionError& error) {
        throw PeerError(cat(name(settings_.rank), " lost ", name(peer), " while the job started: ", error.what()));
      }
    }
  }

  [[nodiscard]] std::string name(int rank) const { return rank_name(rank, contacts_[rank].host); }

  const LinkSettings& settings_;
  Secret secret_;
  PeerLinks peers_;
  std::vector<Socket> data_;
  std::vector<Contact> contacts_;
  Deadline deadline_{0};
};

}  // namespace

PeerLinks connect_peers(const LinkSettings& settings) {
  if (settings.size > 1) return Builder(settings).build();
  PeerLinks alone{.generation = settings.generation, .hosts = {settings.host}, .islands = {0}};
  alone.controls.resize(1);
  alone.links.resize(1);
  return alone;
}

std::string rank_name(int rank, const std::string& host) { return cat("rank ", rank, " (", host, ")"); }

}  // namespace covey::net
