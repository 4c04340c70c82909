#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "covey/buffer.h"
#include "covey/error.h"
#include "covey/rendezvous.h"

namespace covey {

class Communicator;
namespace net {
class Operation;
}

/// The role that a cluster description gives this process. Only workers train; any other role gets a group of one.
enum class Role : std::uint8_t { worker, evaluator, server };

/// `automatic` uses shared memory between the ranks of one host and TCP between hosts.
enum class Transport : std::uint8_t { automatic, tcp, mpi };

/// Where ranks first swap addresses: at rank 0's port, in the store that torchrun's agent holds there, or through MPI.
enum class Meeting : std::uint8_t { rank_zero, torchrun, mpi };

/// The all-reduce algorithm. `automatic` chooses by the message's size and by how ranks are spread over hosts.
enum class Algorithm : std::uint8_t { automatic, ring, doubling, two_level };

struct GroupOptions {
  int rank = 0;
  int size = 1;
  Role role = Role::worker;
  std::string address;    ///< The address of rank 0's host.
  int port = 0;           ///< Where rank 0 waits for the others, or a server for its workers.
  bool one_host = false;  ///< The launcher says that all ranks are on this host.
  std::string key;        ///< The job's secret. Without one, the job stays on one host.
  std::string host;       ///< This host's name in messages; by default its own. Only equal names share memory.
  int first_port = 0;     ///< With `last_port`, it bounds the ports of all other listeners; 0 allows any.
  int last_port = 0;
  double timeout = 30;         ///< Seconds of silence after which a rank counts as lost.
  double start_timeout = 300;  ///< Seconds that ranks wait for each other at the start.
  Transport transport = Transport::automatic;
  Algorithm algorithm = Algorithm::automatic;
  std::shared_ptr<Rendezvous> rendezvous;  ///< If set, it replaces `address`, `port` and `key`.
  std::function<void()> interrupt;         ///< Waits call it ten times a second; it throws to end one.
  std::vector<std::string> servers;        ///< "HOST:PORT" of each server that runs apart from the workers.
  Meeting meeting = Meeting::rank_zero;
  bool tls = false;  ///< Encrypts every connection, with keys that come from `key`.

  // Covey's launchers set the rest.
  std::string store;        ///< The address of the store that holds the job's membership and copies of its checkpoints.
  std::string store_key;    ///< The store's secret; by default `key`.
  std::string job = "job";  ///< The job's name in the store.
  std::string task;         ///< The launcher's name for this process.
  int min_workers = 0;      ///< If above 0, training goes on while at least this many workers are left.
  bool joins = false;       ///< This process joins a running job, and is a group of one until its first batch.

  [[nodiscard]] bool is_elastic() const { return !store.empty() && (min_workers > 0 || joins); }
};

/// A call that runs in the background. Its buffers must be left alone until it is done, so the destructor waits.
class Work {
 public:
  Work() = default;
  Work(std::shared_ptr<Communicator> communicator, std::shared_ptr<net::Operation> operation);
  Work(Work&& other) noexcept = default;
  Work& operator=(Work&& other) noexcept;
  ~Work();

  void wait();
  [[nodiscard]] bool done() const;

 private:
  std::shared_ptr<Communicator> communicator_;
  std::shared_ptr<net::Operation> operation_;
};

/// A handle on a set of ranks. Every rank makes the same collective calls in the same order, or all get an error.
/// Copies refer to the same group, and the connections close with the last copy.
///
/// In an elastic job, rank() and size() change when a step is redone. If a worker is lost, barrier() returns,
/// all_reduce() of floating-point values gives NaN, and other calls throw PeerError, until the next step has regrouped
/// the workers.
class Group {
 public:
  explicit Group(std::shared_ptr<Communicator> communicator);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] Role role() const;

  /// Reduces `values` in place. Every rank ends with the same bits.
  void all_reduce(Buffer values, Op op = Op::sum) const;
  /// `input` holds size() blocks as long as `output`; rank r gets the reduction of all blocks r.
  void reduce_scatter(Buffer input, Buffer output, Op op = Op::sum) const;
  /// `output` gets every rank's `input`, by rank.
  void all_gather(Buffer input, Buffer output) const;
  void broadcast(Buffer values, int root = 0) const;
  /// Block r of `input` goes to rank r; block r of `output` comes from it.
  void all_to_all(Buffer input, Buffer output) const;
  void barrier() const;
  /// Messages between two ranks with one tag arrive in order. A send may return before its receive begins.
  void send(Buffer values, int to, int tag = 0) const;
  void receive(Buffer values, int from, int tag = 0) const;

  [[nodiscard]] Work all_reduce_async(Buffer values, Op op = Op::sum) const;
  [[nodiscard]] Work reduce_scatter_async(Buffer input, Buffer output, Op op = Op::sum) const;
  [[nodiscard]] Work all_gather_async(Buffer input, Buffer output) const;
  [[nodiscard]] Work broadcast_async(Buffer values, int root = 0) const;
  [[nodiscard]] Work all_to_all_async(Buffer input, Buffer output) const;
  [[nodiscard]] Work barrier_async() const;
  [[nodiscard]] Work send_async(Buffer values, int to, int tag = 0) const;
  [[nodiscard]] Work receive_async(Buffer values, int from, int tag = 0) const;

  /// Returns the group of `ranks`, numbered in that order. Only those ranks call it, and it sends nothing.
  [[nodiscard]] Group subgroup(const std::vector<int>& ranks) const;
  /// Collective: ranks with the same `color` form a group, in their present order.
  [[nodiscard]] Group split(int color) const;

  /// Ends every call of the job, on every rank, with an error that gives `reason`.
  void abort(const std::string& reason) const;
  /// Leaves the job, sub-groups included, without waiting for the last handle to go.
  void close() const;

  [[nodiscard]] const std::shared_ptr<Communicator>& communicator() const { return communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_;
};

/// Reads this process's job from the environment. Without a launcher's variables, the job is a group of one.
GroupOptions discover();

/// Joins the job, and returns once all its ranks are connected.
Group init(const GroupOptions& options = discover());

}  // namespace covey
