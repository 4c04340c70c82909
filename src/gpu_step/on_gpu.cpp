#include "gpu_step/on_gpu.h"

#include "gpu_step/gpu_buffers.h"
#include "group/discovery.h"
#include "step/sync_step.h"
#include "strategy/wrapper.h"

namespace covey {
namespace {

using gpu::Gpu;

// The inner strategy sees a model in the host's memory. Before each of its collective calls, that copy gets what has
// changed on the GPU, and afterwards the GPU gets what the call has changed.
class OnGpu final : public Wrapper, private Accelerator, private Recovery {
 public:
  OnGpu(const Group& group, ModelDescription model, const Configuration& config, std::shared_ptr<GpuArena> twin,
        const MakeOnHost& make)
      : group_(group),
        twin_(std::move(twin)),
        buffers_(twin_->gpu(), model.buffers),
        is_synchronous_(is_synchronous(config)),
        has_own_optimizer_(model.has_own_optimizer),
        is_trained_(model.parameters.size()) {
    twin_->gpu().finish(Gpu::caller);
    std::vector<std::vector<std::byte>> values;
    for (Tensor& parameter : model.parameters) {
      std::byte* const copy = values.emplace_back(parameter.bytes()).data();
      twin_->gpu().copy_now(copy, std::exchange(parameter.data, copy), parameter.bytes());
    }
    model.buffers = buffers_.copies();
    model.gpu = twin_;
    if (config.is_resident) {
      auto step = std::make_unique<SyncStep>(group, model, config, [&](Worker& worker, LocalGradients&) {
        return make_gpu_owners(worker, config.compression);
      });
      resident_ = step.get();
      inner_ = std::move(step);
    } else {
      inner_ = make(model);
    }
    recovery_ = inner_->parts().recovery;
    twin_->attach(inner_->arena());
    put_everything();
  }

  Parts parts() override {
    Parts own = inner_->parts();
    own.accelerator = this;
    if (own.recovery != nullptr) own.recovery = this;
    return own;
  }

  std::shared_ptr<std::byte> memory(Arena::Half half, std::size_t parameter) override {
    return twin_->memory(half, parameter);
  }
  void use_stream(void* stream) override { twin_->gpu().use_stream(stream); }
  bool run_ahead() override { return resident_ != nullptr && resident_->run_ahead(); }
  bool was_skipped() override { return resident_ != nullptr && resident_->was_skipped(); }

  void set_rules(std::vector<Rule> rules) override {
    for (std::size_t parameter = 0; parameter < std::min(rules.size(), is_trained_.size()); ++parameter)
      is_trained_[parameter] = is_trained_[parameter] || rules[parameter].kind != Rule::Kind::none;
    inner_->set_rules(std::move(rules));
  }
  void move_buffers(std::span<const std::span<std::byte>> places) override { buffers_.move(places); }

  void reduce_gradients() override {
    const bool is_news = !twin_->is_resident() && !gradients().reduced();
    if (is_news) fetch_gradients();
    inner_->reduce_gradients();
    if (is_news) put_gradients();
  }

  StepResult step() override {
    if (!twin_->is_resident())
      twin_->fetch_gradients([&](std::size_t parameter) { return gradients().exists(parameter); });
    return around_step([&] { return inner_->step(); }, true);
  }

  std::optional<StepResult> stand_in() override {
    const bool may_regroup = recovery_ != nullptr;
    const auto step = [&] {
      if (may_regroup) twin_->unpin();
      return inner_->stand_in();
    };
    return around_step(step, !may_regroup);
  }

  void retire() override {
    retired_ = true;
    inner_->retire();
  }

  void save(const std::filesystem::path& folder, TrainingState state) override {
    // In an elastic job the other workers keep the request, in case the chief is lost before it has saved.
    if (group_.rank() != 0 && recovery_ == nullptr) return;
    fetch_everything();
    // Aborted NCCL kernels may leave garbage in the weights, which must not be saved.
    if (twin_->is_resident() && group_.size() > 1) group_.communicator()->engine().check("save()");
    const GpuBuffers others = point_to_host(state.model);
    inner_->save(folder, std::move(state));
  }

  std::string load(const std::filesystem::path& folder, TrainingState state) override {
    fetch_everything();
    GpuBuffers others = point_to_host(state.model);
    std::string extra = inner_->load(folder, std::move(state));
    others.put_changed();
    put_everything();
    return extra;
  }

  [[nodiscard]] bool must_recover() const override { return recovery_->must_recover(); }
  void take_part() override { recovery_->take_part(); }
  [[nodiscard]] bool is_current() const override { return recovery_->is_current(); }
  [[nodiscard]] std::vector<std::int64_t> restorable_steps() const override { return recovery_->restorable_steps(); }
  void secure() override {
    if (restorable_steps().empty()) return;
    fetch_everything();
    recovery_->secure();
    put_everything();
  }
  std::string recover(const Describe& describe) override {
    fetch_everything();
    forget_gradients();
    twin_->unpin();
    std::string snapshot = recovery_->recover(describe);
    put_everything();
    return snapshot;
  }

 private:
  [[nodiscard]] Strategy& inner() const override { return *inner_; }

  template <class Step>
  std::invoke_result_t<Step> around_step(Step step, bool only_trained_change) {
    const bool shares_buffers = !retired_ && (!twin_->is_resident() || group_.size() > 1);
    const bool was_reduced = gradients().reduced();
    if (!twin_->is_resident()) fetch_weights();
    if (shares_buffers) buffers_.fetch();
    auto result = step();
    if (shares_buffers) buffers_.put_changed();
    if (twin_->is_resident()) return result;
    if (has_own_optimizer_ && !was_reduced) put_gradients();
    forget_gradients();
    twin_->put(Arena::weights, [&](std::size_t parameter) {
      return is_trained_[parameter] || !is_synchronous_ || !only_trained_change;
    });
    return result;
  }

  void fetch_gradients() {
    twin_->fetch_gradients([&](std::size_t parameter) { return gradients().exists(parameter); });
    twin_->gpu().finish(Gpu::side);
  }

  // The caller may then change the gradients unseen, so they must be fetched again.
  void put_gradients() {
    twin_->put(Arena::gradients, [&](std::size_t parameter) { return gradients().exists(parameter); });
    forget_gradients();
  }

  void forget_gradients() {
    for (std::size_t parameter = 0; parameter < arena().size(); ++parameter) twin_->forget_copy(parameter);
  }

  void fetch_weights() {
    twin_->fetch_weights();
    if (!twin_->is_resident()) twin_->gpu().finish(Gpu::side);
  }

  void fetch_everything() {
    fetch_weights();
    buffers_.fetch();
  }

  void put_everything() {
    twin_->put(Arena::weights, [](std::size_t) { return true; });
    buffers_.put_changed();
    twin_->gpu().finish(Gpu::caller);
  }

  // Points the tensors at host memory. Returns the copies of those that are neither in the arena nor buffers, such as
  // another optimizer's parameters.
  GpuBuffers point_to_host(std::vector<Tensor>& tensors) {
    const std::byte* const weights = twin_->at(Arena::weights, 0, 0);
    const auto is_in_arena = [&](const Tensor& tensor) {
      return !std::less<>()(tensor.data, weights) && std::less<>()(tensor.data, weights + arena().bytes());
    };
    std::vector<Tensor> rest = tensors;
    std::erase_if(
        rest, [&](const Tensor& tensor) { return is_in_arena(tensor) || buffers_.copy_of(tensor.data) != nullptr; });
    GpuBuffers others(twin_->gpu(), std::move(rest));
    for (Tensor& tensor : tensors) {
      std::byte* const buffer = buffers_.copy_of(tensor.data);
      tensor.data = is_in_arena(tensor) ? arena().data(Arena::weights) + (tensor.data - weights)
                    : buffer != nullptr ? buffer
                                        : others.copy_of(tensor.data);
    }
    return others;
  }

  Group group_;
  std::shared_ptr<GpuArena> twin_;
  GpuBuffers buffers_;
  bool is_synchronous_;
  bool has_own_optimizer_;
  std::vector<bool> is_trained_;
  bool retired_ = false;
  std::unique_ptr<Strategy> inner_;
  SyncStep* resident_ = nullptr;  // The inner strategy, if it steps on the GPU.
  Recovery* recovery_ = nullptr;  // It belongs to the inner strategy, and is null unless the job is elastic.
};

}  // namespace

std::unique_ptr<Strategy> make_on_gpu(const Group& group, const ModelDescription& model, const Configuration& config,
                                      std::shared_ptr<GpuArena> twin, const MakeOnHost& make) {
  return std::make_unique<OnGpu>(group, model, config, std::move(twin), make);
}

}  // namespace covey
