// How an elastic job saves, and how it makes sure that the loss of its chief does not lose its last save.
#include "base/fault_point.h"
#include "base/log.h"
#include "base/termination.h"
#include "elastic/elastic.h"
#include "state/checkpoint_mirror.h"
#include "state/folder_lock.h"

namespace covey {

namespace fs = std::filesystem;

void Elastic::save(const fs::path& folder, TrainingState state) {
  if (!is_current_) return;
  // Only the stages together have a pipeline's state. If one is lost, the loop goes back and comes to this save again.
  if (!point().is_whole()) {
    if (group_.rank() == 0 && !attempt([&] { write(folder, std::move(state)); }))
      log("step ", progress_.steps, " is not saved to ", folder.string(), ", since the pipeline has lost a stage");
    return;
  }
  if (group_.rank() != 0) return deferred_.add(folder, std::move(state));
  fault_point(FaultPoint::save_called);
  deferred_.forget(folder);
  if (!write(folder, state)) deferred_.add(folder, std::move(state));
}

// Returns false if the generation is broken, so that the servers cannot be asked for their part.
bool Elastic::write(const fs::path& folder, TrainingState state) {
  state.step = exact_ ? progress_.steps : inner_->steps();
  const auto write_all = [&] { inner_->write(folder, std::move(state)); };
  if (exact_) write_all();  // This worker has all of the state, whatever has become of the others.
  if (!exact_ && !attempt(write_all)) return false;
  has_saved_as_chief_ = true;
  may_lack_save_ = false;
  return true;
}

void Elastic::write_deferred() {
  for (const auto& save : deferred_.take()) {
    try {
      if (exact_ && !deferred_.is_intact(*save)) fail("the program has changed its weights or optimizer since save()");
      if (write(save->folder, save->state)) {
        log("the worker on ", job_.host, " has saved step ", progress_.steps, " to ", save->folder.string(),
            ", since the job lost a worker before that save was known to be done");
      } else {
        deferred_.add(save->folder, save->state);
      }
    } catch (const std::exception& error) {
      // The program has gone past its save() and cannot be told. A later step makes up for it; leave() reports it.
      failed_save_ = cat(save->folder.string(), " could not be saved in place of the lost chief: ", error.what());
      log(failed_save_);
    }
  }
}

std::string Elastic::load(const fs::path& folder, TrainingState state) {
  secure();
  std::string extra = inner_->load(folder, std::move(state));
  deferred_.clear();  // The chief has taken part, so it is past its saves.
  progress_.steps = inner_->steps();
  kept_.remember_buffers();
  return extra;
}

// From now on, folders and the store refuse what an earlier chief writes.
void Elastic::follow_chief() {
  const Roster& roster = membership_->roster();
  const bool is_of_cluster = !job_.store_key.empty();
  const std::int64_t first_task = is_of_cluster ? parse_number<std::int64_t>(roster.founder.task).value_or(0) : 0;
  ChiefTerm::set_for_this_process(
      {is_of_cluster ? job_.job : roster.founder.id, ChiefTerm::term_of(first_task, roster.chief_since)});
  if (std::exchange(chief_since_, roster.chief_since) == roster.chief_since) return;
  has_saved_as_chief_ = false;
  may_lack_save_ = !is_new_ && group_.rank() == 0;
}

// At the end of the job, returns why its last save is missing, or an empty string.
std::string Elastic::find_missing_save() {
  const Roster& roster = membership_->roster();
  if (!failed_save_.empty()) return failed_save_;
  if (roster.chief_since == 0) return "";
  const auto stored = checkpoint_mirror::newest();
  const bool is_step_stored = stored && stored->step >= progress_.steps;
  if (may_lack_save_ && !is_step_stored)
    return "the chief was lost after the last step, and no other worker had called save(); call it on every rank";

  // A program may save where RANK is 0, or where its rank was 0 at the start. That is now the first chief's
  // replacement, which therefore judges if it is here.
  const auto replacement = std::ranges::find(roster.members, roster.founder.task, &Member::task);
  const bool is_replaced = replacement != roster.members.end() && !roster.founder.task.empty();
  const bool judges = group_.rank() == (is_replaced ? replacement - roster.members.begin() : 0);
  if (!judges || has_saved_as_chief_ || (stored && stored->term >= ChiefTerm::of_this_process().term)) return "";
  const bool was_asked = !deferred_.empty();
  write_deferred();
  if (!failed_save_.empty()) return failed_save_;
  if (has_saved_as_chief_ || (!was_asked && (!stored || is_step_stored))) return "";
  return "the job has not saved since it lost its chief; call save() on every rank";
}

void Elastic::secure_last_save() {
  const std::string reason = find_missing_save();
  if (reason.empty()) return;
  fail_at_exit();
  log("the job's last save is missing: ", reason);
  const fs::path folder = fs::absolute(cat("rescued-step-", progress_.steps));
  kept_.let_buffers_go();
  TrainingState state{.optimizer = &kept_.replication.state, .rules = rules_, .step = progress_.steps};
  for (std::size_t index = 0; index < kept_.arena.size(); ++index) state.model.push_back(kept_.arena.parameter(index));
  std::ranges::copy(kept_.model.buffers, std::back_inserter(state.model));
  save_checkpoint(folder, state);
  log("the final weights are in ", folder.string(), " on ", job_.host);
}

}  // namespace covey
