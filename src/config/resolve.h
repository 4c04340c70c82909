#pragma once

#include <memory>
#include <set>

#include "config/settings.h"
#include "covey/group.h"

/// Which features combine is decided here. docs/combinations.md is generated from resolve().
namespace covey {

/// What Covey has found out about a job, beside the options that its user gave.
struct Facts {
  int workers = 1;
  bool is_elastic = false;  ///< The job was started with --min, or this worker joins one that was.
  bool joins = false;
  bool can_redo_steps = true;      ///< The adapter can redo a step, as an elastic job needs.
  bool has_own_optimizer = false;  ///< The framework runs the update, which is therefore not fused.
  bool overlap_forward = false;    ///< The user asked for it.
  bool has_half = false;           ///< Some parameters are float16 or bfloat16.
  bool has_float64 = false;
  bool compresses_nothing = false;  ///< The compression that was asked for applies to no parameter.
  bool is_mostly_frozen = false;    ///< Most of the model's bytes do not train, as with LoRA.
  int gpu_workers = 0;              ///< How many workers have their model on a GPU.
  std::string nccl_obstacle;        ///< Why the GPUs cannot talk to each other, if they cannot.

  // These facts show only once the loop runs, and they change nothing but the notes.
  bool autocast = false;
  bool compiled = false;
  bool reads_gradients = false;  ///< The loop asks for the global gradient, as clip_grad_norm_ does.
  bool has_planned = false;
  bool calls_forward_backward = false;
  bool steps_without_forward_backward = false;
};

class Notices;

/// The options as the job will really run them.
struct Configuration : TrainingOptions {
  bool survives_losses = false;  ///< Training goes on in a new generation when a worker is lost.
  bool is_resident = false;      ///< Steps run on the GPUs, and not in the hosts' memory.
  bool overlap_forward = false;
  bool may_pipeline = false;  ///< A loop that calls forward_backward() may get a pipeline.
  /// Parameters stay with their stages. Otherwise a pipeline divides only the passes, and all workers update as usual.
  bool stages_parameters = false;
  std::string pipeline_mesh;         ///< A mesh that has a pipeline axis is here, and not in `mesh`.
  std::vector<std::string> notes;    ///< Each note names something that the user asked for and does not get.
  std::shared_ptr<Notices> notices;  ///< resolve() leaves this to its caller.
};

/// This is a pure function. It throws for what cannot be done, and adds a note for what is done only in part.
Configuration resolve(const TrainingOptions& options, const Facts& facts);

/// Logs each of resolve()'s notes once: at the start, or as soon as the fact behind it is known.
class Notices {
 public:
  /// Only rank 0 of `group` logs anything.
  Notices(Group group, TrainingOptions options, Facts facts);

  void learn(bool Facts::* fact);
  /// For a note that the caller finds out itself, and that resolve() may give too.
  void log_once(const std::string& note);

 private:
  void log_new_notes(bool speaks);

  Group group_;
  TrainingOptions options_;
  Facts facts_;
  std::set<std::string> logged_;
};

}  // namespace covey
