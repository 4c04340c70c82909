#pragma once

#include "server/presence.h"

namespace covey::server {

/// A worker's copy of the servers' values. It remembers each chunk's version, so that only changes travel.
struct Mirror {
  Mirror(std::byte* values, const Chunks& chunks) : data(values), versions(chunks.size(), kNoVersion) {}

  std::byte* data;
  std::vector<std::int64_t> versions;
};

/// A table, as one worker uses it. Calls return at once unless they say otherwise. What their callbacks touch must be
/// guarded by `client().lock()`, and must outlive this object or its `close()`.
class Remote {
 public:
  using Then = std::function<void()>;
  using Choice = std::function<bool(std::size_t tensor)>;

  /// Waits until every server has taken the table.
  Remote(const Group& group, const Spec& spec, std::span<const Endpoint> servers, int seat);
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  ~Remote() { close(); }
  void close();

  [[nodiscard]] Client& client() const { return *client_; }
  [[nodiscard]] const Chunks& chunks() const { return chunks_; }
  [[nodiscard]] int seat() const { return seat_; }

  void set_rules(std::span<const Rule> rules);
  void set_members(std::span<const int> seats);

  /// `gradient` gives the form and the body.
  void push(std::size_t chunk, double weight, Client::Fill gradient, Client::OnAnswer on_answer);
  /// Pushes likewise, and fetches the resulting values into `mirror`.
  void push(std::size_t chunk, double weight, Client::Fill gradient, Mirror& mirror, Then then = {});
  void apply(std::size_t chunk, double scale, Mirror& mirror);
  void fetch(std::size_t chunk, Mirror& mirror, Then then = {});
  /// Fetches nothing if the mirror, whatever its version, has the right values already.
  void fetch_unless_same(std::size_t chunk, Mirror& mirror);
  void pull(std::size_t chunk, std::uint16_t slot, Client::OnAnswer on_answer);
  /// `bytes` must stay as they are until wait_for_pulls().
  void store(std::size_t chunk, std::uint16_t slot, std::span<const std::byte> bytes, std::int64_t number = 0);

  /// These methods block until the servers have answered.
  void wait_for_pushes() { client_->drain(Client::pushes, "a push to the servers"); }
  void wait_for_pulls() { client_->drain(Client::pulls, "a pull from the servers"); }
  void fetch_all(Mirror& mirror, const Choice& tensors);
  void store_all(const std::byte* values, const Choice& tensors, std::int64_t number = 0);
  Verdict ask(Signal signal, std::int64_t number = 0);

  void ask(Signal signal, std::int64_t number, std::function<void(const Verdict&)> on_verdict);
  void tell(Signal signal, std::int64_t number = 0) { ask(signal, number, {}); }
  void ask_all_to_stop();

 private:
  void request(Client::Lane lane, std::size_t chunk, Client::Fill fill, Client::OnAnswer on_answer);
  void tell_all(const Message& message);
  Client::OnAnswer into(Mirror& mirror, std::size_t chunk, Then then = {}) const;

  Group group_;
  Chunks chunks_;
  std::shared_ptr<Client> client_;
  int seat_;
  std::vector<Rule> rules_;
};

}  // namespace covey::server
