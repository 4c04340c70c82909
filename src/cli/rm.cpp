#include <CLI/CLI.hpp>

#include "base/text.h"
#include "cli/cluster_verbs.h"

namespace covey::cli {

Action define_rm(CLI::App& verb) {
  return with_job(verb, [](const cluster::ClusterClient& client, const cluster::Job& job) {
    if (job.state != cluster::Job::State::ended) fail("job ", job.id, " is ", job.condition(), "; stop it first");
    client.forget(job);
    return 0;
  });
}

}  // namespace covey::cli
