#pragma once

#include "cluster/placement.h"
#include "group/roster.h"

namespace covey::cluster {

/// All that a job's next move depends on, beside the job and the nodes.
struct Facts {
  double now = 0;
  bool trusts_absence = true;                  ///< Every living agent has had time to renew its lease.
  std::optional<Roster> roster;                ///< If the job trains elastically.
  bool is_federated = false;                   ///< It does without any worker but the chief.
  std::vector<store::ignite::Holder> holders;  ///< Of its cache; none while that is not known.
  std::string problem_with_cache;
};

/// Moves the job on as far as it can go now. It reads no clock and no store.
void advance(Job& job, Floor& floor, const Facts& facts);

/// Has the job's tasks end, and then the job itself.
void end_job(Job& job, Job::Outcome outcome, int status, std::string reason, double now);

}  // namespace covey::cluster
