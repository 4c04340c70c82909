#include "group/torchrun_rendezvous.h"

#include <thread>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/elements.h"
#include "base/environment.h"
#include "net/socket.h"

// PyTorch's TCPStore: a request is one byte and its arguments, and text has its length in front as 64 bits.
namespace covey {
namespace {

enum class Query : std::uint8_t { validate, set, get = 3, add, check };

class TorchrunRendezvous final : public Rendezvous {
 public:
  explicit TorchrunRendezvous(GroupOptions options) : options_(std::move(options)), deadline_(options_.start_timeout) {
    constexpr std::uint32_t kMagic = 0x3C85F7CE;
    connect();
    socket_.send_all(Writer().put(Query::validate).put(kMagic).bytes(), deadline_);
    // The store outlives a restart of the workers, and may serve several groups.
    prefix_ = cat("/covey/init/", get_variable("TORCHELASTIC_RESTART_COUNT").value_or("0"), "/");
    send(Query::add, {cat(prefix_, "joins/", options_.rank)}, Writer().put<std::int64_t>(1).bytes());
    prefix_ += cat(receive<std::int64_t>(), "/");
    if (!options_.key.empty()) return;
    if (options_.rank == 0) send(Query::set, {prefix_ + "key", to_hex(random_bytes(32))});
    options_.key = fetch("key", 0);
  }

  std::string key() override { return options_.key; }

  std::vector<Card> exchange(const std::string& card) override {
    const net::Address own = socket_.local_address();
    send(Query::set,
         {cat(prefix_, options_.rank), Writer().put_text(card).put_text(own.is_loopback() ? "" : own.host()).bytes()});
    std::vector<Card> cards(options_.size);
    for (int rank = 0; rank < options_.size; ++rank) {
      const std::string entry = fetch(cat(rank), rank);
      Reader reader(entry);
      cards[rank] = {reader.get_text(), reader.get_text()};
    }
    return cards;
  }

 private:
  void connect() {
    std::vector<std::string> tried;
    for (const net::Address& address : net::resolve(options_.address, options_.port)) {
      try {
        socket_ = net::Socket::connect(address, deadline_.within(options_.timeout));
        return;
      } catch (const net::ConnectionError& error) {
        tried.push_back(cat(address.text(), " (", error.what(), ")"));
      }
    }
    throw PeerError(cat("rank ", options_.rank, " cannot reach the store of torchrun's agent; tried ", join(tried)));
  }

  void send(Query query, std::initializer_list<std::string> texts, const std::string& rest = "") {
    Writer request;
    request.put(query);
    if (query == Query::check) request.put<std::uint64_t>(texts.size());
    for (const std::string& text : texts) request.put<std::uint64_t>(text.size()).put_raw(text.data(), text.size());
    socket_.send_all(request.bytes() + rest, Deadline(options_.timeout));
  }

  template <class T>
  T receive() {
    return Reader(socket_.receive_all(sizeof(T), Deadline(options_.timeout))).get<T>();
  }

  std::string fetch(const std::string& name, int giver) {
    while (send(Query::check, {prefix_ + name}), receive<std::uint8_t>() != 0) {
      if (deadline_.passed())
        throw PeerError(cat("rank ", giver, " never came in ", options_.start_timeout, " s (COVEY_START_TIMEOUT)"));
      if (options_.interrupt) options_.interrupt();
      std::this_thread::sleep_for(Seconds(0.01));
    }
    send(Query::get, {prefix_ + name});
    const auto size = receive<std::uint64_t>();
    if (size > kMiB) fail("torchrun's store announced a value of ", size, " bytes");
    return socket_.receive_all(size, Deadline(options_.timeout));
  }

  GroupOptions options_;
  Deadline deadline_;
  net::Socket socket_;
  std::string prefix_;
};

}  // namespace

std::shared_ptr<Rendezvous> make_torchrun_rendezvous(const GroupOptions& options) {
  return std::make_shared<TorchrunRendezvous>(options);
}

}  // namespace covey
