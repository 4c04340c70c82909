#include <CLI/CLI.hpp>

#include "base/files.h"
#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/results.h"

namespace covey::cli {

Action define_resume(CLI::App& verb) {
  using cluster::Job;
  auto attach = std::make_shared<bool>();
  verb.add_flag("--attach", *attach, "Follow the job's output, and exit with its status");
  verb.footer("The new job has the old one's name, command and files, and finds all that the old one wrote.");
  return with_job(verb, [attach](const cluster::ClusterClient& client, const Job& job) {
    if (job.state != Job::State::ended) fail("job ", job.id, " is still ", job.condition());
    if (job.outcome == Job::Outcome::finished) fail("job ", job.id, " has finished, so there is nothing to resume");
    if (!job.keeps_folder)
      fail("job ", job.id, " ended under a release that kept no folder; fetch it into yours, and submit that");
    const TemporaryFolder source;
    const TemporaryFolder results;
    store::unpack(client.store(), job.request.bundle, source.path());
    if (!cluster::gather_results(client, job, results.path()).is_whole)
      fail("job ", job.id, " would lose its latest checkpoint; fetch it, and submit what you want to keep");
    for (const auto& [node, result] : job.results) {
      if (!result.problem.empty()) log(result.problem);
    }
    return after_submitting(client, client.resume(job, source.path(), results.path()), *attach);
  });
}

}  // namespace covey::cli
