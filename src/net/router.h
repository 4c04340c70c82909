#pragma once

#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "net/link.h"
#include "net/memory.h"

namespace covey::net {

class Router;

/// A call in progress. It posts transfers, and posts more as they finish.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual void start(Router& router) = 0;
  virtual void on_transfer(Router& router, std::uint32_t lane) = 0;
  /// The job's ranks that take part.
  [[nodiscard]] virtual std::vector<int> members() const = 0;

  std::uint64_t context = 0;
  std::uint64_t sequence = 0;
  Call call;
  bool done = false;
};

/// One frame's worth of an operation.
struct Transfer {
  Operation* operation = nullptr;
  std::uint32_t lane = 0;  ///< Handed back to the operation.
  std::uint64_t tag = 0;   ///< The same at both ends.
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  bool reduce = false;  ///< For a receive: combine into `data` by the call's op.
};

/// Moves frames between operations and links. It has no thread and no lock, and never blocks.
///
/// A link is read only while something here needs it, so a sender that runs ahead is held back by the link itself.
/// Before a sleep the caller asks to `drain` all links: frames that nobody has asked for are then kept aside, which
/// rules out deadlock between calls that ranks started in different orders.
class Router {
 public:
  /// `links` and `names` are by rank; this rank's own link is null.
  Router(int rank, std::uint32_t generation, std::vector<std::unique_ptr<Link>> links, std::vector<std::string> names);

  void start(const std::shared_ptr<Operation>& operation);
  void send(int peer, const Transfer& transfer);
  void receive(int peer, const Transfer& transfer);
  void put(int peer, std::uint64_t window, std::size_t offset, std::span<const std::byte> bytes);
  /// A *window* is memory that peers put bytes into.
  void open_window(std::uint64_t id, std::shared_ptr<Memory> window);
  /// Also withdraws this rank's own puts to windows of that id, whose bytes may then be freed.
  void close_window(std::uint64_t id);

  /// Makes one pass over the links, and returns whether anything moved.
  bool pump(bool drain);
  /// Tells each operation's next member which call this rank is in, so that a mismatch is an error and not a hang.
  void probe();
  /// Forgets all work; no buffer is touched afterwards.
  void clear();
  void finish_writing();

  /// Fills `entries` with what to poll for, by rank. Returns false if there is work to do without sleeping.
  bool arm(bool drain, std::vector<pollfd>& entries);
  void disarm(std::span<const pollfd> entries);

  [[nodiscard]] bool has_work() const;
  /// Whether the last frame received, or one waiting to be sent, is a large one between hosts. The next event is then
  /// too far off to spin for.
  [[nodiscard]] bool moves_bulk() const;
  /// Unlike the result of pump(), this does not count probes as progress.
  [[nodiscard]] std::uint64_t transfers_finished() const { return transfers_finished_; }
  [[nodiscard]] const std::vector<std::shared_ptr<Operation>>& operations() const { return operations_; }
  std::size_t take_bytes_sent(int peer) { return std::exchange(peers_[peer].bytes_sent, 0); }
  [[nodiscard]] bool waits_for(int peer) const;
  [[nodiscard]] const Link* link(int peer) const { return peers_[peer].link.get(); }

 private:
  struct Outgoing {
    FrameHeader header;
    Transfer transfer;
    std::vector<std::byte> copy;
  };
  struct Early {
    FrameHeader header;
    std::vector<std::byte> payload;
  };
  // Where the frame at the head of a link goes; fixed until all of it has come.
  struct Landing {
    std::byte* into = nullptr;
    std::optional<Transfer> transfer;
    std::shared_ptr<Memory> window;
  };
  struct Peer {
    std::unique_ptr<Link> link;
    std::deque<Outgoing> outgoing;
    std::vector<Transfer> posted;
    std::deque<Early> early;
    std::optional<Landing> landing;
    bool unclaimed_head = false;
    std::size_t bytes_sent = 0;
  };

  [[nodiscard]] bool wants_to_read(const Peer& peer, bool drain) const;
  bool write_one(Peer& peer);
  bool read_one(int rank, bool drain);
  std::optional<Landing> choose_landing(int rank, const FrameHeader& header, bool drain);
  std::optional<Transfer> claim(int rank, const FrameHeader& header);
  void keep_aside(int rank, const FrameHeader& header, const std::byte* payload);
  void deliver(const Transfer& transfer, const std::byte* payload);
  void check_agreement(int rank, const FrameHeader& header, const Operation& operation) const;
  bool advance_operations();

  int rank_;
  std::uint32_t generation_;
  std::vector<std::string> names_;
  std::vector<Peer> peers_;
  std::vector<std::shared_ptr<Operation>> operations_;
  std::vector<Transfer> finished_;
  std::map<std::uint64_t, std::shared_ptr<Memory>> windows_;
  std::size_t early_bytes_ = 0;
  bool last_came_in_bulk_ = false;
  std::uint64_t transfers_finished_ = 0;
};

}  // namespace covey::net
