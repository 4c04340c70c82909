#pragma once

#include "cluster/placement.h"
#include "group/roster.h"

namespace covey::cluster {

/// Everything that the scheduler needs to know about a job, apart from its record and the nodes.
struct Facts {
  double now = 0;
  bool trusts_absence = true;    ///< Every living agent has had time to renew its lease.
  std::optional<Roster> roster;  ///< If the job trains elastically.
  bool is_federated = false;     ///< The job can go on without any worker but the chief.
  /// The nodes that hold the job's cache. It is empty until they are known.
  std::vector<store::ignite::Holder> holders;
  std::string problem_with_cache;
};

/// Moves the job on as far as it can go now. It reads no clock and no store.
void advance(Job& job, Floor& floor, const Facts& facts);

/// Tells the job's tasks to end. The job itself ends once they have.
void end_job(Job& job, Job::Outcome outcome, int status, std::string reason, double now);

}  // namespace covey::cluster
