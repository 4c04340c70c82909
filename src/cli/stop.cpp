#include <CLI/CLI.hpp>
#include <thread>

#include "base/log.h"
#include "base/termination.h"
#include "cli/cluster_verbs.h"
#include "cluster/scheduler.h"

namespace covey::cli {

Action define_stop(CLI::App& verb) {
  using cluster::Job;
  verb.footer("Workers get SIGTERM, and the job's --grace seconds to save. The command waits until they have ended.");
  return with_job(verb, [](const cluster::ClusterClient& client, const Job& found) {
    constexpr double kBeyondGrace = 60;
    client.change(found.id, [](Job& job) {
      end_job(job, Job::Outcome::stopped, kTerminatedStatus, "", cluster::seconds_since_1970());
    });
    for (const Deadline deadline(found.request.grace + kBeyondGrace);; std::this_thread::sleep_for(Seconds(0.1))) {
      const Job job = client.job(found.id).value_or(Job{.state = Job::State::ended});
      if (job.state == Job::State::ended) {
        log("job ", found.id, " has ", job.condition());
        return 0;
      }
      if (deadline.passed() || client.nodes().empty()) {
        log("job ", found.id, " will stop as soon as its agents respond");
        return 0;
      }
    }
  });
}

}  // namespace covey::cli
