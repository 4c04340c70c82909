#include <CLI/CLI.hpp>
#include <thread>

#include "base/log.h"
#include "cli/cluster_verbs.h"
#include "cluster/console.h"
#include "cluster/output.h"

namespace covey::cli {
namespace {

using cluster::Job;

void show(cluster::Console& console, const std::vector<cluster::Line>& lines) {
  for (const cluster::Line& line : lines) {
    if (line.label.empty()) console.clear_progress();
    line.label.empty() ? log(line.text) : console.show(line.stream, line.label, line.text);
  }
}

}  // namespace

int follow(const cluster::ClusterClient& client, const std::string& id) {
  cluster::Console console(true);
  cluster::OutputReader reader;
  std::string said;
  const auto say_once = [&](const std::string& text) {
    if (std::exchange(said, text) != text && !text.empty()) log(text);
  };
  for (const Deadline patience(1);; std::this_thread::sleep_for(Seconds(0.2))) {
    try {
      const std::optional<Job> job = client.job(id);
      if (!job) fail("job ", id, " is no longer in the store");
      show(console, reader.read(client.store(), *job));
      const bool waits = job->state == Job::State::waiting && !job->reason.empty() && patience.passed();
      say_once(waits ? cat("job ", id, " waits: ", job->reason) : "");
      if (job->state != Job::State::ended) continue;
      console.clear_progress();
      if (job->outcome != Job::Outcome::finished)
        log("job ", id, " has ", job->condition(), job->reason.empty() ? "" : ": ", job->reason);
      return job->status;
    } catch (const store::Unavailable& error) {
      say_once(cat(error.what(), "; trying on"));
    }
  }
}

Action define_attach(CLI::App& verb) {
  auto past_alone = std::make_shared<bool>();
  verb.add_flag("--no-follow", *past_alone, "Show the output so far, and exit");
  verb.footer("The command exits with the job's status. Ctrl-C leaves the job running.");
  return with_job(verb, [past_alone](const cluster::ClusterClient& client, const Job& job) {
    if (!*past_alone) return follow(client, job.id);
    cluster::Console console(true);
    show(console, cluster::OutputReader().read(client.store(), job));
    return 0;
  });
}

}  // namespace covey::cli
