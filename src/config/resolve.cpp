#include "config/resolve.h"

#include <cmath>

#include "base/log.h"
#include "exchange/compression.h"
#include "plan/layout.h"

namespace covey {
namespace {

using Entry = std::pair<std::string, std::string>;

bool splits(const Entry& entry) {
  const std::string choice = lower(trim(entry.second));
  return choice.starts_with("columns") || choice.starts_with("rows");
}

bool sends_factors(const Entry& entry) { return lower(trim(entry.second)).ends_with("factors"); }

// Returns the reason of the first case that holds, or an empty string.
std::string_view first_reason(std::initializer_list<std::pair<bool, std::string_view>> cases) {
  const auto* found = std::ranges::find(cases, true, &std::pair<bool, std::string_view>::first);
  return found == cases.end() ? "" : found->second;
}

constexpr std::string_view kOwnOptimizer =
    "the optimizer is not PyTorch's SGD, Adam, AdamW, Adagrad or RMSprop, so every worker runs it on the whole "
    "gradient";
constexpr std::string_view kElastic = "with --min every worker updates the whole model";
constexpr std::string_view kReadsGradients =
    "the loop reads the global gradient, as clip_grad_norm_ does; clip_norm= clips without that";
constexpr std::string_view kNeedsWholeGradients = "combine = min or max needs each worker's whole gradient";

class Resolver {
 public:
  Resolver(const TrainingOptions& options, const Facts& facts)
      : config_{options}, facts_(facts), compression_(kind_of(options.compression)) {}

  Configuration run() && {
    refuse_foreign_options();
    take_pipeline_mesh();
    refuse_layouts();
    fit_to_optimizer();
    if (facts_.is_elastic) fit_to_elastic_job();
    if (facts_.gpu_workers > 0) fit_to_gpus();
    fit_compression();
    if (facts_.is_mostly_frozen && is(Preset::federated))
      give_up("the chief holds frozen weights twice", "its server keeps them for clients that have other ones");
    if (facts_.overlap_forward) fit_overlap();
    note_limits_of_planner();
    fit_pipeline();
    if (facts_.compiled && (config_.overlap_forward || std::ranges::any_of(config_.layout, splits)))
      fail("split layers and overlap_forward cannot be used with torch.compile");
    return std::move(config_);
  }

 private:
  [[nodiscard]] bool is(Preset preset) const { return preset_of(config_) == preset; }
  [[nodiscard]] std::string describe_strategy() const {
    const bool is_stale = is(Preset::parameter_server) && !is_synchronous(config_);
    return config_.strategy + (is_stale ? " with staleness or backup workers" : "");
  }
  [[nodiscard]] bool has_mesh() const { return !trim(config_.mesh).empty(); }
  [[nodiscard]] bool leaves_parameters_uncompressed() const {
    return config_.compression != Compression::none &&
           (facts_.has_half || (facts_.has_float64 && !compression_.takes_float64));
  }

  // Adds a note, unless `reason` is empty or the worker has nobody to exchange anything with.
  void give_up(std::string_view what, std::string_view reason) {
    if (!reason.empty() && (facts_.workers > 1 || facts_.is_elastic))
      config_.notes.push_back(cat(what, ", since ", reason));
  }

  void refuse_foreign_options() const {
    check_settings(config_, facts_.workers);
    if (!std::isfinite(config_.clip_norm) || config_.clip_norm < 0)
      fail("clip_norm is ", config_.clip_norm, "; it must be above 0, or 0 for no clipping");
    const auto refuse = [&](bool given, std::string_view what, std::string_view where) {
      if (given) fail(what, " is for ", where, ", and the strategy is ", describe_strategy());
    };
    if (!has_plan(config_)) {
      refuse(has_mesh() || !config_.layout.empty(), "a mesh or a layout", "auto, hybrid and allreduce");
      refuse(!compression_.works_with_servers, cat("compression ", compression_.name), "auto, hybrid and allreduce");
      refuse(config_.compression != Compression::none && !is(Preset::local_sgd), "compression",
             "auto, hybrid, allreduce and local-sgd");
    }
    if (!is_synchronous(config_)) {
      refuse(!config_.buffers.empty(), "a rule for buffers", "workers that all step together");
      refuse(config_.sync_batch_norm, "sync_batch_norm", "workers that all step together");
      refuse(config_.combine != Combine::mean, "combine", "workers that all step together");
    }
  }

  void take_pipeline_mesh() {
    if (!has_mesh()) return;
    const plan::Mesh mesh(config_.mesh, facts_.workers);
    if (!mesh.has_axis(plan::Mesh::kPipelineAxis)) {
      if (is(Preset::pipeline)) fail("mesh '", config_.mesh, "' has no axis named pipeline, as in data:2,pipeline:2");
      return;
    }
    if (mesh.axes() > (mesh.has_axis("data") ? 2 : 1))
      fail("mesh '", config_.mesh, "' has a pipeline axis, beside which it may only have one named data");
    if (is(Preset::allreduce)) fail("mesh '", config_.mesh, "' has a pipeline axis, and the strategy is allreduce");
    if (facts_.is_elastic) fail("a mesh cannot be used with --min, where the workers may change");
    config_.pipeline_mesh = std::exchange(config_.mesh, "");
    config_.strategy = name_of(Preset::pipeline);
  }

  void refuse_layouts() const {
    if (is(Preset::pipeline) && !config_.layout.empty()) fail("a layout cannot be used with a pipeline");
    for (const Entry& entry : config_.layout) {
      const std::string_view reason = first_reason(
          {{(splits(entry) || sends_factors(entry)) && !plan::adds_gradients(config_.combine), kNeedsWholeGradients},
           {splits(entry) && !is(Preset::hybrid),
            "only strategy hybrid splits layers, since every rank must then call forward"}});
      if (!reason.empty()) fail("layout '", entry.first, "' = '", entry.second, "': ", reason);
    }
  }

  void fit_to_optimizer() {
    if (!facts_.has_own_optimizer) return;
    if (is(Preset::downpour) || is(Preset::distributed_hogwild) ||
        (is(Preset::parameter_server) && !is_synchronous(config_))) {
      fail("strategy ", describe_strategy(),
           " runs the optimizer itself here, so that must be SGD, Adam, AdamW, Adagrad or RMSprop");
    }
    if (is(Preset::parameter_server)) give_up("the parameter servers only sum gradients", kOwnOptimizer);
  }

  void do_without_split_layers(std::string_view where, std::string_view reason) {
    if (has_mesh()) fail("a mesh cannot be used ", where);
    for (const Entry& entry : config_.layout) {
      if (splits(entry)) fail("a split of ", entry.first, " cannot be used ", where);
    }
    if (!is(Preset::hybrid)) return;
    config_.strategy = name_of(Preset::automatic);
    give_up("strategy hybrid runs as auto and splits no layer", reason);
  }

  void fit_to_elastic_job() {
    config_.survives_losses = facts_.can_redo_steps && !is(Preset::federated);
    if (!config_.survives_losses) {
      if (facts_.joins) fail("only a loop that can redo a step can join a running job, and not under federated");
      // Federated training survives the loss of a client by itself.
      if (!is(Preset::federated))
        config_.notes.emplace_back(
            "--min cannot redo a step of a TensorFlow loop, or of a Keras model's own train_step(); this job restarts "
            "as a whole if a worker fails");
      return;
    }
    constexpr std::string_view kWhere = "with --min, where the workers may change";
    if (!config_.shares.empty()) fail("shares cannot be used ", kWhere);
    if (config_.group_size > 1) fail("group_size cannot be used ", kWhere);
    do_without_split_layers(kWhere, "with --min any worker may be lost, and a split layer has only one copy");
    if (is(Preset::parameter_server) && is_synchronous(config_)) {
      config_.strategy = name_of(Preset::reduction_server);
      config_.staleness = config_.backup_workers = config_.group_size = std::nullopt;
      give_up("strategy parameter-server runs as reduction-server", kElastic);
    }
  }

  void fit_to_gpus() {
    if (facts_.has_own_optimizer && is_synchronous(config_) && !facts_.joins && facts_.gpu_workers < facts_.workers) {
      fail(
          "this optimizer would round differently on a GPU and on a CPU; to mix them, use SGD, Adam, AdamW, Adagrad or "
          "RMSprop");
    }
    do_without_split_layers("on a GPU", "layers are split only on CPUs");
    const bool exchanges = facts_.workers > 1;
    const std::string not_on_gpus = cat("compression ", compression_.name, " runs on the CPU");
    const std::string_view reason = first_reason(
        {{facts_.is_elastic, "the job is elastic"},
         {!has_plan(config_), "only auto, hybrid and allreduce step on the GPUs"},
         {exchanges && is(Preset::pipeline), "the stages of a pipeline update their weights on the CPU"},
         {exchanges && !facts_.nccl_obstacle.empty(), facts_.nccl_obstacle},
         {exchanges && !config_.layout.empty(), "there is a layout"},
         {exchanges && !compression_.works_between_gpus, not_on_gpus},
         {exchanges && leaves_parameters_uncompressed(), "only some parameters are float32 and can be compressed"}});
    config_.is_resident = reason.empty();
    if (!config_.is_resident)
      config_.notes.push_back(cat("gradients and weights pass through the hosts' memory, since ", reason));
  }

  void fit_compression() {
    if (config_.compression_rank && !compression_.has_rank)
      fail("compression_rank is for compression powersgd, and the compression is ", compression_.name);
    if (compression_.only_adds && !plan::adds_gradients(config_.combine))
      fail("compression ", compression_.name, " only adds gradients, and ", kNeedsWholeGradients);
    if (leaves_parameters_uncompressed()) {
      give_up("some parameters travel uncompressed", cat("compression ", compression_.name, " is for float32",
                                                         compression_.takes_float64 ? " and float64" : ""));
    } else if (facts_.compresses_nothing) {
      give_up("all parameters travel uncompressed",
              cat("none is large enough for compression ", compression_.name, " to pay"));
    }
    if (!compression_.encodes_updates || !has_plan(config_)) return;
    give_up("gradients are compressed on their way to the owners, and their sum comes back uncompressed",
            first_reason({{config_.survives_losses, kElastic},
                          {facts_.has_own_optimizer, kOwnOptimizer},
                          {facts_.reads_gradients, kReadsGradients}}));
  }

  void fit_overlap() {
    const std::string_view reason =
        first_reason({{!has_plan(config_), "it is only for the strategies auto, hybrid and allreduce"},
                      {config_.survives_losses, kElastic},
                      {facts_.has_own_optimizer, kOwnOptimizer},
                      {facts_.gpu_workers > 0, "a GPU gets all new weights within step()"},
                      {compression_.encodes_updates, "step() must decode the new weights"}});
    config_.overlap_forward = reason.empty();
    give_up("overlap_forward is off", reason);
  }

  void note_limits_of_planner() {
    const bool plans = (is(Preset::automatic) || is(Preset::hybrid)) && !has_mesh() && config_.layout.empty();
    const bool adds = plan::adds_gradients(config_.combine);
    if (plans || std::ranges::any_of(config_.layout, sends_factors)) {
      give_up("layers send whole gradients in place of sufficient factors",
              first_reason({{!adds, kNeedsWholeGradients},
                            {facts_.gpu_workers > 0, "the framework runs them on a GPU"},
                            {facts_.autocast, "they run under autocast"},
                            {facts_.compiled, "they run under torch.compile"}}));
    }
    if (std::ranges::any_of(config_.layout, splits) || (is(Preset::hybrid) && has_mesh())) {
      give_up("split layers send their whole gradients to every worker",
              first_reason({{facts_.has_own_optimizer, kOwnOptimizer}, {facts_.reads_gradients, kReadsGradients}}));
    }
    if (!plans || !is(Preset::hybrid) || facts_.has_planned) return;
    give_up("the planner of strategy hybrid splits no layer",
            first_reason({{!adds, kNeedsWholeGradients},
                          {facts_.has_own_optimizer, kOwnOptimizer},
                          {facts_.autocast, "layers run under autocast"},
                          {facts_.compiled, "layers run under torch.compile"},
                          {facts_.reads_gradients, kReadsGradients}}));
  }

  void fit_pipeline() {
    const bool is_asked_for = is(Preset::pipeline);
    if (is_asked_for && config_.combine != Combine::mean)
      fail("a pipeline computes the mean over the global batch, so combine must be mean");
    if (is_asked_for && config_.compression != Compression::none)
      fail("compression cannot be used with a pipeline, whose stages send activations and no gradients");
    if (!is_asked_for && !is(Preset::automatic) && !is(Preset::hybrid)) return;
    const std::string_view other_choice =
        first_reason({{has_mesh() || !config_.layout.empty(), "a mesh or a layout is given"},
                      {!config_.shares.empty(), "shares are given"},
                      {config_.combine != Combine::mean, "combine is not mean"}});
    if (!is_asked_for && !other_choice.empty()) {
      if (facts_.calls_forward_backward) give_up("the job gets no pipeline", other_choice);
      return;
    }
    const std::string_view obstacle = first_reason(
        {{facts_.has_own_optimizer && !is_asked_for, kOwnOptimizer},
         {config_.is_resident, "steps run on the GPUs; strategy pipeline passes them through the hosts' memory"},
         {facts_.compiled, "the model runs under torch.compile"}});
    config_.may_pipeline = obstacle.empty();
    config_.stages_parameters = !facts_.has_own_optimizer;
    if (is_asked_for || facts_.calls_forward_backward) give_up("the job gets no pipeline", obstacle);
    if (!config_.may_pipeline || !is_asked_for) return;
    if (facts_.has_own_optimizer) give_up("the pipeline's stages send their gradients to every worker", kOwnOptimizer);
    if (facts_.steps_without_forward_backward)
      give_up("strategy pipeline runs as auto", "the loop does not call optimizer.forward_backward()");
  }

  Configuration config_;
  const Facts& facts_;
  const CompressionKind& compression_;
};

}  // namespace

Configuration resolve(const TrainingOptions& options, const Facts& facts) { return Resolver(options, facts).run(); }

Notices::Notices(Group group, TrainingOptions options, Facts facts)
    : group_(std::move(group)), options_(std::move(options)), facts_(std::move(facts)) {
  log_new_notes(group_.rank() == 0 && !facts_.joins);  // A worker that joins is alone so far.
}

void Notices::learn(bool Facts::* fact) {
  if (std::exchange(facts_.*fact, true)) return;
  try {
    log_new_notes(group_.rank() == 0);
  } catch (const Error&) {
    // The fact may hold for only a part of the model, so the adapter refuses at the layer that cannot run.
    facts_.*fact = false;
  }
}

void Notices::log_once(const std::string& note) {
  if (logged_.insert(note).second && group_.rank() == 0) log(note);
}

void Notices::log_new_notes(bool speaks) {
  for (const std::string& note : resolve(options_, facts_).notes) {
    if (logged_.insert(note).second && speaks) log(note);
  }
}

}  // namespace covey
