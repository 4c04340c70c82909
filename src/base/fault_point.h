#pragma once

#include <array>
#include <cstdint>

namespace covey {

/// The moments in a step's commit, in joining and in saving at which a test can kill or freeze a worker.
enum class FaultPoint : std::uint8_t {
  step_summed,     ///< The worker has the whole gradient, and has not voted.
  step_voting,     ///< It has decided to vote, and the others have not heard so.
  step_agreed,     ///< It has all votes, and has not applied the update.
  step_applied,    ///< It has applied the update, and has not returned from the step.
  join_announced,  ///< It has told the store that it waits for the next generation.
  join_listed,     ///< It has found itself in the next roster.
  join_dialling,   ///< It has published its address, and has not connected.
  join_connected,
  join_described,  ///< It has the snapshot of the loop's state.
  join_handed_over,
  join_built,  ///< All have built their strategies, and this worker has not told the store so.
  save_called,
  save_drafted,  ///< Its draft folder exists, and it has not checked whether it is still the chief.
  save_checked,  ///< It has checked, and has not cleared away other writers' drafts.
  save_model_written,
  save_written,
  save_committed,
  save_half_moved,
  save_moved,
  save_uploaded  ///< The store has the files, and no record names them yet.
};

/// In the order of FaultPoint.
constexpr std::array kFaultPointNames = {"step-summed",    "step-voting",      "step-agreed",        "step-applied",
                                         "join-announced", "join-listed",      "join-dialling",      "join-connected",
                                         "join-described", "join-handed-over", "join-built",         "save-called",
                                         "save-drafted",   "save-checked",     "save-model-written", "save-written",
                                         "save-committed", "save-half-moved",  "save-moved",         "save-uploaded"};
static_assert(kFaultPointNames.size() == static_cast<std::size_t>(FaultPoint::save_uploaded) + 1);

/// Kills or freezes this process if COVEY_FAULT=POINT:RANK:OCCURRENCE:kill|freeze says so. Commas separate several
/// faults. RANK is the variable of that name in a worker that starts the job, and "new" in one that joins.
void fault_point(FaultPoint point);

}  // namespace covey
