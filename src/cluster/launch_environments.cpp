#include "cluster/launch_environments.h"

#include "base/text.h"
#include "cluster/recipe.h"
#include "cluster/shepherd_link.h"
#include "cluster/sync.h"

namespace covey::cluster {
namespace {

struct Preparation {
  ShepherdLink link;
  double timeout = 0;
  std::vector<std::string> errors;
};

}  // namespace

std::map<std::string, std::string> prepare_environments(const Launch& job, const LaunchPlacement& placement,
                                                        Console& console, const net::Interrupt& interrupt) {
  constexpr std::size_t kMaxErrors = 200;
  std::map<std::string, std::string> pythons;
  if (job.uses_host_python || placement.remote_hosts().empty()) return pythons;
  const auto launcher = job.sync.empty() ? Recipe::Launcher::run : Recipe::Launcher::run_with_sync;
  const std::string recipe = Recipe::write_for(job.command, working_folder(job, ""), launcher);
  std::map<std::string, Preparation> running;
  for (int rank = 0; !recipe.empty() && rank < placement.ranks(); ++rank) {
    const std::string& host = placement.host_of(rank);
    if (host.empty() || running.contains(host)) continue;
    const Assignment assignment = preparation_for(placement.assignment_for(rank, false), recipe);
    running.emplace(host, Preparation{ShepherdLink(host, assignment), assignment.timeout});
  }
  for (Deadline next_beat(0); !running.empty(); interrupt()) {
    std::vector<pollfd> entries;
    for (const auto& [host, one] : running) std::ranges::copy(one.link.entries(), std::back_inserter(entries));
    net::poll_for(entries, 0.05);
    const bool beats = next_beat.passed();
    if (beats) next_beat = Deadline(std::min(1.0, running.begin()->second.timeout / 10));
    for (auto entry = running.begin(); entry != running.end();) {
      const std::string& host = entry->first;
      Preparation& one = entry->second;
      const auto listener = [&](News news, std::string_view line) {
        if (news == News::errors && one.errors.size() < kMaxErrors) one.errors.emplace_back(line);
        if (news == News::output && line.starts_with("covey: ")) console.show(STDERR_FILENO, host, line);
        if (const auto python = news == News::output ? python_in(line) : std::nullopt) pythons[host] = *python;
      };
      if (beats) one.link.order(Order::alive);
      auto end = one.link.listen(listener);
      if (!end && one.link.seconds_silent() > 2 * one.timeout) end = one.link.abandon(listener);
      if (end && end->status != 0) {
        std::ranges::copy(one.link.refusal(), std::back_inserter(one.errors));
        for (const std::string& line : one.errors) console.show(STDERR_FILENO, host, line);
        throw PreparationFailed(cat("cannot prepare ", host, " for the job"), end->status);
      }
      entry = end ? running.erase(entry) : std::next(entry);
    }
  }
  return pythons;
}

}  // namespace covey::cluster
