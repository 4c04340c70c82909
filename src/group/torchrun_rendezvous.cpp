#include "group/torchrun_rendezvous.h"

#include "base/bytes.h"
#include "base/elements.h"
#include "group/store_rendezvous.h"
#include "net/socket.h"

// PyTorch's TCPStore: a request is one byte and its arguments, and text has its length in front as 64 bits.
namespace covey {
namespace {

enum class Query : std::uint8_t { validate, set, get = 3, check = 5 };

class AgentStore {
 public:
  explicit AgentStore(const GroupOptions& options) : socket_(connect(options)), timeout_(options.timeout) {
    constexpr std::uint32_t kMagic = 0x3C85F7CE;
    socket_.send_all(Writer().put(Query::validate).put(kMagic).bytes(), Deadline(timeout_));
  }

  [[nodiscard]] net::Address own_address() const { return socket_.local_address(); }

  void set(const std::string& key, const std::string& value) { send(Query::set, {key, value}); }

  std::optional<std::string> get(const std::string& key) {
    send(Query::check, {key});
    if (receive<std::uint8_t>() != 0) return std::nullopt;
    send(Query::get, {key});
    const auto size = receive<std::uint64_t>();
    if (size > kMiB) fail("torchrun's store announced a value of ", size, " bytes");
    return socket_.receive_all(size, Deadline(timeout_));
  }

 private:
  static net::Socket connect(const GroupOptions& options) {
    const Deadline deadline(options.start_timeout);
    std::vector<std::string> tried;
    for (const net::Address& address : net::resolve(options.address, options.port)) {
      try {
        return net::Socket::connect(address, deadline.within(options.timeout));
      } catch (const net::ConnectionError& error) {
        tried.push_back(cat(address.text(), " (", error.what(), ")"));
      }
    }
    throw PeerError(cat("rank ", options.rank, " cannot reach the store of torchrun's agent; tried ", join(tried)));
  }

  void send(Query query, std::initializer_list<std::string> texts) {
    Writer request;
    request.put(query);
    if (query == Query::check) request.put<std::uint64_t>(texts.size());
    for (const std::string& text : texts) request.put<std::uint64_t>(text.size()).put_raw(text.data(), text.size());
    socket_.send_all(request.bytes(), Deadline(timeout_));
  }

  template <class T>
  T receive() {
    return Reader(socket_.receive_all(sizeof(T), Deadline(timeout_))).get<T>();
  }

  net::Socket socket_;
  double timeout_;
};

}  // namespace

std::shared_ptr<Rendezvous> make_torchrun_rendezvous(const GroupOptions& options) {
  const auto store = std::make_shared<AgentStore>(options);
  const net::Address own = store->own_address();
  return make_store_rendezvous(options,
                               {std::bind_front(&AgentStore::set, store), std::bind_front(&AgentStore::get, store)},
                               "agent", own.is_loopback() ? "" : own.host());
}

}  // namespace covey
