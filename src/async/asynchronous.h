#pragma once

#include "async/finite_buffers.h"
#include "base/text.h"
#include "step/fingerprints.h"
#include "step/server_state.h"
#include "step/sync_step.h"
#include "step/worker_groups.h"

namespace covey {

/// The base of all strategies in which groups of workers do not step together.
///
/// Within a group, often of one worker, a `SyncStep` takes each step. The group's leader then exchanges with the
/// servers as its strategy says, and passes any changed weights on to its group. From the end of stand_in() until the
/// next step, the workers are *at rest* and hold the servers' weights.
///
/// A frozen parameter is *dormant*: the arena has its only copy, and nothing is exchanged for it. A leader *rouses* it
/// when it gets a gradient or changes.
class Asynchronous : public Resumable {
 public:
  ~Asynchronous() override { disconnect(); }

  Parts parts() override;
  [[nodiscard]] Status status() const override { return {inner_.steps(), stopped_}; }

  void set_samples(double samples) override;
  std::vector<PassReport> weigh_pass(const PassReport& own) override;
  void set_batch(double rows, double total, Sampler* sampler) override;
  void set_rules(std::vector<Rule> rules) override;
  void move_buffers(std::span<const std::span<std::byte>> places) override;

  void reduce_gradients() override;
  StepResult step() override;
  std::optional<StepResult> stand_in() override;
  void retire() override;

  OptimizerState& optimizer_state() override { return inner_.optimizer_state(); }
  void save(const std::filesystem::path& folder, TrainingState state) override;
  std::string load(const std::filesystem::path& folder, TrainingState state) override;

  /// Only a group's leader may call this.
  void write(const std::filesystem::path& folder, TrainingState state) override;
  void copy_state_out(CarriedState& state) override;
  void resume(const CarriedState& state, std::int64_t steps) override;
  [[nodiscard]] StepResult outcome() const override { return inner_.outcome(); }

 protected:
  struct Traits {
    bool pushes_gradients = false;  ///< If false, it pushes changes of weights, or nothing.
    bool mirrors_in_arena = false;  ///< The servers' values land in the arena itself.
    bool saves_own_weights = false;
    bool stores_dormant = false;  ///< The servers have the dormant parameters too, from the start.
  };

  Asynchronous(const Group& group, const ModelDescription& model, const Configuration& options, Traits traits);
  /// Collective. The servers get rank 0's weights.
  void connect(server::Spec spec, const ModelDescription& model);
  void use(std::unique_ptr<server::Remote> remote);
  /// A subclass must call this in its destructor if the client's callbacks touch its members.
  void disconnect();

  /// These return each tensor's rule: the one that the group applies itself, and the one that servers apply to a push.
  [[nodiscard]] virtual std::vector<Rule> local_rules() const { return rules_; }
  [[nodiscard]] virtual std::vector<Rule> server_rules() const = 0;
  /// Whether the servers' rules have state that `optimizer_state()` does not hold.
  [[nodiscard]] virtual bool has_outer_state() const { return true; }

  /// Returns any other state on which the servers' rules depend.
  virtual std::vector<Tensor> outer_settings() { return {}; }

  /// Leaders call these: the first two around the group's step, flush() when the group has no batches left, and
  /// conclude() when no group has any.
  virtual void before_step() {}
  virtual void exchange(StepResult& result) = 0;
  virtual void flush() {}
  virtual void conclude();

  /// Collective. While the workers are at rest, it gives them and the servers rank 0's weights.
  virtual void adopt_weights();
  /// This runs before the first step after a rest.
  virtual void wake();
  virtual void come_to_rest();

  [[nodiscard]] const server::Chunks& chunks() const { return remote_->chunks(); }
  [[nodiscard]] std::byte* weights_of(std::size_t chunk) const {
    return arena_.data(Arena::weights) + chunks()[chunk].offset;
  }
  [[nodiscard]] bool is_trained(std::size_t parameter) const { return rules_[parameter].kind != Rule::Kind::none; }
  [[nodiscard]] bool is_dormant(std::size_t tensor) const { return tensor < is_dormant_.size() && is_dormant_[tensor]; }
  [[nodiscard]] bool chunk_is_dormant(std::size_t chunk) const { return is_dormant(chunks()[chunk].tensor); }
  /// Whether the servers' values replace this worker's.
  [[nodiscard]] bool is_exchanged(std::size_t tensor) const {
    return !is_dormant(tensor) && (!traits_.pushes_gradients || is_trained(tensor));
  }
  /// From now on the parameter is exchanged, and its changes count from its present values.
  virtual void rouse(std::size_t parameter);
  /// Does so for one that the loop has changed already.
  virtual void rouse_edited(std::size_t parameter) { rouse(parameter); }
  void rouse_all_edited();
  /// Takes part in a round with a dormant chunk, which other members may have roused.
  void push_nothing(std::size_t chunk, double weight, server::Remote::Then then = [] {});
  /// Copies the mirror's chunks into the arena, once every dormant one has been fetched too.
  void take_conclusion();
  /// Copies the mirror's chunk into the arena.
  void take(std::size_t chunk);
  /// Returns the factor that `clip_norm` asks for, for a gradient that the group does not apply itself.
  double clip(StepResult& result) const;
  /// Throws if the loop has changed weights, since servers that apply gradients would undo the change.
  void refuse_edits() const;
  void note_weights();

  WorkerGroups groups_;
  Group team_;
  TrainingOptions options_;
  Traits traits_;
  Buffers buffers_;
  FiniteBuffers finite_buffers_{buffers_.tensors()};
  SyncStep inner_;
  const Arena& arena_;
  const LocalGradients& gradients_;
  Fingerprints prints_;
  std::vector<Rule> rules_;
  std::vector<bool> is_dormant_;  ///< It is by parameter, and only a leader's is kept up.
  std::shared_ptr<net::Memory> copy_;
  std::unique_ptr<server::Mirror> mirror_;
  std::unique_ptr<server::Remote> remote_;
  std::unique_ptr<ServerState> server_state_;
  std::vector<std::uint8_t> changed_;  ///< It marks the chunks that the leader has yet to pass on to its group.
  double gain_ = 1;                    ///< The leader passes its value on to its group too.
  std::int64_t round_ = 0;
  bool resting_ = true;
  bool retired_ = false;
  bool stopped_ = false;

 private:
  enum class Purpose : std::uint8_t { rest, adopt };
  struct Meeting {
    bool adopts = false;
    bool any_trained = false;
  };
  class Busy;

  StepResult finish_step(StepResult result);
  void rouse_those_with_gradients();
  void look_for_an_edit();
  [[nodiscard]] bool has_stored_values(const server::Mirror& mirror, std::size_t tensor) const;
  void pass_on(StepResult& result);
  Meeting meet(Purpose purpose);
  void merge_buffers();

  int number_;
  std::size_t last_looked_at_ = 0;
  double samples_ = 0;  // The samples since the last rest.
  bool busy_ = false;   // The client's lock guards these two.
  bool away_ = false;
};

std::unique_ptr<Resumable> make_asynchronous(const Group& group, const ModelDescription& model,
                                             const Configuration& options);
std::unique_ptr<Resumable> make_parameter_server(const Group& group, const ModelDescription& model,
                                                 const Configuration& options);
std::unique_ptr<Resumable> make_downpour(const Group& group, const ModelDescription& model,
                                         const Configuration& options);
std::unique_ptr<Resumable> make_hogwild(const Group& group, const ModelDescription& model,
                                        const Configuration& options);
std::unique_ptr<Resumable> make_distributed_hogwild(const Group& group, const ModelDescription& model,
                                                    const Configuration& options);
std::unique_ptr<Resumable> make_local_sgd(const Group& group, const ModelDescription& model,
                                          const Configuration& options);
std::unique_ptr<Resumable> make_federated(const Group& group, const ModelDescription& model,
                                          const Configuration& options);

}  // namespace covey
