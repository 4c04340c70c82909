#include "cluster/records.h"

#include "base/time.h"
#include "store/record.h"

namespace covey::cluster {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Resources, cores, memory_mib, gpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Usage, cores, memory_mib)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Node, id, life, name, address, addresses, offered, used, port,
                                                announced, serves_store, closed_peers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Request, name, command, variables, bundle, excluded, workers,
                                                min_workers, servers, own_servers, evaluator, each, restarts, grace,
                                                cache, recipe)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Task, number, role, index, phase, joins, node, life, node_name, address,
                                                port, gpus, variables, halt, status, victim, hopeless, lost, settled,
                                                failures, since)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Event, time, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Result, problem, folder, bundle)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Job, id, submitted, request, state, outcome, status, reason, since,
                                                restarts, starts, partitions, tasks, nodes, results, checkpoints,
                                                events, inherited, keeps_folder)

std::string Task::label() const {
  return role == Role::evaluator ? "evaluator" : cat(role == Role::server ? "server " : "", index);
}

std::string Task::title() const { return cat(is_worker() ? "worker " : "", label(), " (", node_name, ")"); }

void Job::note(double now, std::string text) {
  constexpr std::size_t kMaxEvents = 64;
  // Each event gets a distinct time, because `covey attach` tells events apart by their times.
  events.push_back({events.empty() ? now : std::max(now, events.back().time + 1e-3), std::move(text)});
  if (events.size() > kMaxEvents) events.erase(events.begin());
}

std::string Job::condition() const {
  if (state == State::ended) return std::array{"ended", "finished", "failed", "stopped"}.at(static_cast<int>(outcome));
  if (outcome != Outcome::none) return "ending";
  return state == State::waiting ? "waiting" : state == State::running ? "running" : "restarting";
}

double seconds_since_1970() { return Seconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

std::string encode(const Node& node) { return store::to_record(node); }
std::string encode(const Job& job) { return store::to_record(job); }
Node decode_node(std::string_view text) { return store::from_record<Node>(text); }
Job decode_job(std::string_view text) { return store::from_record<Job>(text); }

}  // namespace covey::cluster
