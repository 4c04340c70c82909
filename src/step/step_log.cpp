#include "step/step_log.h"

#include <bit>

#include "base/log.h"

namespace covey {
namespace {

constexpr std::string_view kNotFinite = " has a NaN or infinite gradient, so all skip the update";

}  // namespace

void StepLog::review(std::int64_t step, std::span<const Report> reports, std::span<const double> weights, bool looked) {
  if (communicator_.rank() != 0) return;
  // An optimizer that takes a closure has done its work before the step, and may have cleared the gradients.
  const bool was_used_up = looked && std::ranges::none_of(reports, &Report::has_gradients);
  std::vector<std::string> notes;
  for (int rank = 0; rank < std::ssize(reports); ++rank) {
    const Report& report = reports[rank];
    if (report.not_finite != 0 && weights[rank] != 0) notes.push_back(cat(communicator_.name(rank), kNotFinite));
    if (report.samples > 0 && report.has_gradients == 0 && reports.size() > 1 && !was_used_up)
      notes.push_back(communicator_.name(rank) + " has no gradient, so this step leaves it out");
  }
  if (!notes.empty()) note(step, join(notes, "; "));
  const bool unequal = find_dissent(reports, &Report::samples, [](const Report&) { return true; }).has_value();
  if (unequal && std::exchange(warns_of_batch_norm_, false)) {
    log("the workers' shares differ and batch norm uses each worker's own samples; set sync_batch_norm for the result "
        "that one process would give");
  }
}

void StepLog::note_skip(std::int64_t step) { note(step, cat(communicator_.name(0), kNotFinite)); }

void StepLog::note(std::int64_t step, const std::string& what) {
  constexpr std::int64_t kAlwaysLogged = 8;
  ++noted_;
  if (noted_ > kAlwaysLogged && !std::has_single_bit<std::uint64_t>(noted_)) return;
  log("step ", step, ": ", what, noted_ > kAlwaysLogged ? cat(" (", noted_, " such steps so far)") : "");
}

}  // namespace covey
