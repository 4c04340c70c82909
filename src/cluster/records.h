#pragma once

#include <map>
#include <optional>

#include "cluster/supervisor.h"
#include "store/bundle.h"

/// The records of a standing cluster. Times are seconds since 1970, and serve only for delays and labels.
namespace covey::cluster {

constexpr const char* kNodePrefix = "node/";
constexpr const char* kJobPrefix = "job/";  ///< In the live table, and then in the history.

struct Resources {
  int cores = 0;
  std::int64_t memory_mib = 0;
  int gpus = 0;
};

/// What all programs on a host use, whether they are Covey's or not.
struct Usage {
  double cores = 0;
  std::int64_t memory_mib = 0;
};

/// The resources that one agent offers. The record is held under a lease.
struct Node {
  std::string id;    ///< The id of the agent's folder, which survives a restart.
  std::string life;  ///< An id that is new with each start of the agent, since tasks die with it.
  std::string name;
  std::string address;  ///< Empty if it does not know which of `addresses` others reach.
  std::vector<std::string> addresses;
  Resources offered;
  Usage used;
  int port = 0;           ///< Of its gateway.
  std::string announced;  ///< The HOST:PORT at which others reach that gateway, if the user has given one.
  bool serves_store = false;
  std::vector<std::string> closed_peers;  ///< It says where the gateway has dialled other nodes in vain.
};

/// What `covey submit` asks for.
struct Request {
  std::string name;
  std::vector<std::string> command;
  std::map<std::string, std::string> variables;
  store::Bundle bundle;
  std::vector<std::string> excluded;
  int workers = 0;      ///< It includes the chief. 0 means one on each node.
  int min_workers = 0;  ///< 0: all.
  int servers = 0;
  bool own_servers = false;  ///< They run `command`, in place of `covey server`.
  bool evaluator = false;
  /// What each worker gets. If it asks for no cores, it reserves one, and shares the node's with the job's other
  /// workers.
  Resources each;
  int restarts = 3;
  double grace = 30;
  std::string cache;
  std::string recipe;  ///< Of the Python environment; empty if the tasks use the agent's own.
};

struct Task {
  using Role = cluster::Role;
  /// The director takes a task as far as `placed`, and its agent the rest of the way.
  enum class Phase : std::uint8_t { waiting, placed, ready, running, ended };

  int number = -1;  ///< Numbers this start among all starts of the job's tasks.
  Role role = Role::worker;
  int index = 0;
  Phase phase = Phase::waiting;
  bool joins = false;  ///< It starts by itself, into a running job.
  std::string node;
  std::string life;
  std::string node_name;
  std::string address;
  int port = 0;
  std::vector<int> gpus;
  std::map<std::string, std::string> variables;
  double halt = -1;  ///< Unless this is negative, the task gets SIGTERM, and SIGKILL this many seconds later.
  int status = 0;
  bool victim = false;    ///< It failed through another's fault.
  bool hopeless = false;  ///< It would only fail again.
  bool lost = false;      ///< It was lost together with its node.
  bool settled = false;   ///< Its end has been dealt with.
  int failures = 0;
  double since = 0;  ///< When it was placed or, while it waits, the earliest time to place it.

  [[nodiscard]] bool is_worker() const { return role == Role::worker; }
  [[nodiscard]] bool is_active() const { return phase != Phase::waiting && phase != Phase::ended; }
  [[nodiscard]] bool has_failed() const { return phase == Phase::ended && (status != 0 || lost); }
  /// "0", "server 1" or "evaluator".
  [[nodiscard]] std::string label() const;
  [[nodiscard]] std::string title() const;
};

/// Begins the event that names the links which a node has left out of its results.
constexpr std::string_view kLinksEvent = "links are not among the results";

struct Event {
  double time = 0;
  std::string text;
};

struct Result {
  std::string problem;  ///< Why there is no bundle.
  std::string folder;   ///< On the nodes, for a checkpoint; empty for all that one node's tasks have written.
  store::Bundle bundle;
};

struct Job {
  enum class State : std::uint8_t { waiting, running, ending, collecting, ended };
  enum class Outcome : std::uint8_t { none, finished, failed, stopped };

  std::string id;
  double submitted = 0;
  Request request;
  State state = State::waiting;
  Outcome outcome = Outcome::none;  ///< With none, a job that is ending will start again.
  int status = 0;
  std::string reason;
  double since = 0;  ///< When it entered its state or, while it waits, the earliest time to start it.
  int restarts = 0;
  int starts = 0;          ///< How many times a task has been started.
  std::string partitions;  ///< Where the cache's partitions were when the workers were placed.
  std::vector<Task> tasks;
  std::vector<std::string> nodes;         ///< All that have had its folder, the chief's last.
  std::map<std::string, Result> results;  ///< By node.
  std::vector<Result> checkpoints;
  std::vector<Event> events;
  store::Bundle inherited;    ///< The results of the job that this one continues.
  bool keeps_folder = false;  ///< It has ended, and the request's bundle is still in the store, for `covey resume`.

  void note(double now, std::string text);
  /// "waiting", "running", "restarting", "ending", or its outcome.
  [[nodiscard]] std::string condition() const;
};

double seconds_since_1970();

std::string encode(const Node& node);
std::string encode(const Job& job);
Node decode_node(std::string_view text);
Job decode_job(std::string_view text);

}  // namespace covey::cluster
