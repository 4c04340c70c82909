#include "base/text.h"
#include "record/history.h"

namespace covey::record {
namespace {

std::string_view host_of(std::string_view worker) { return worker.substr(std::min(worker.find('('), worker.size())); }

bool stays_on_one_host(const History& run) {
  return std::ranges::all_of(run.traffic,
                             [](const auto& link) { return host_of(link.first.first) == host_of(link.first.second); });
}

bool is_among(const std::string& strategy, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, strategy) > 0;
}

std::string remedy_for_network(const std::string& strategy) {
  if (is_among(strategy, {"allreduce", "reduction-server", "parameter-server"}))
    return "strategy auto, which sends each layer in its cheapest form, or a larger batch";
  if (strategy == "pipeline") return "a faster link, or strategy auto, which leaves hosts idle if they do not pay";
  if (is_among(strategy, {"auto", "hybrid"})) return "a larger batch, int8 compression, or strategy local-sgd";
  if (is_among(strategy, {"local-sgd", "federated"})) return "more local_steps";
  return strategy == "downpour" ? "a larger n_fetch and n_push" : "a larger batch, or strategy local-sgd";
}

std::string verdict_of_plan(const History& run) {
  return cat(" The planner finds that ", run.plan_verdict, run.plan_advice.empty() ? "" : " ", run.plan_advice);
}

}  // namespace

std::string verdict_on(const History& run) {
  constexpr double kMuch = 0.2;
  const Effort total = total_of(run.efforts);
  const double transfer = total.share_of(&Effort::transfer);
  const double waiting = total.share_of(&Effort::waiting);
  if (!run.failure.empty())
    return cat("The run failed after step ", run.steps,
               ": fix the cause below and resume, or use --min to survive a lost worker.");
  if (total.seconds() == 0) return "No times are on record: train some more steps, and report again.";
  if (run.seconds_lost > kMuch * run.seconds) {
    return cat("Changes of workers cost ", percent(run.seconds_lost / run.seconds),
               " of the time: leave out hosts that keep failing, or lower COVEY_TIMEOUT.");
  }
  if (run.efforts.size() == 1 && run.strategy == "federated" && transfer + waiting >= kMuch) {
    return cat("The chief waits for its clients for ", percent(transfer + waiting),
               " of the time: try more local_steps, or set round_seconds.");
  }
  if (run.efforts.size() == 1 && transfer + waiting < kMuch)
    return "One worker's computing limits this run: try a second machine. `optimizer.plan(workers=2)` or `covey plan` "
           "says what it would gain.";
  const std::string network = cat("The network limits this run, with ", percent(transfer), " of the time");
  const bool is_network = transfer >= kMuch && transfer >= waiting && !stays_on_one_host(run);
  if (!run.do_all_hosts_pay)
    return (is_network ? network : "Not every host pays in this run") + "." + verdict_of_plan(run);
  if (const Pace pace = pace_of(run.efforts); !pace.laggard.empty() && 2 * waiting > transfer) {
    return cat(
        "The others wait for ", pace.laggard, ", which costs ", percent(waiting),
        " of the time: give it a smaller share, as Covey's loader does unless shares are fixed, or leave it out.");
  }
  if (is_network && !run.plan_verdict.empty()) return network + "." + verdict_of_plan(run);
  if (is_network) return cat(network, ": try ", remedy_for_network(run.strategy), ".");
  if (transfer + waiting >= 2 * kMuch || waiting >= kMuch) {
    return cat("Workers spend ", percent(transfer + waiting),
               " of the time on synchronising after each step: try a larger batch, and keep other programs off "
               "their cores.");
  }
  return cat("Computing limits this run, with ", percent(total.share_of(&Effort::compute)),
             " of the time: try more or faster machines.");
}

}  // namespace covey::record
