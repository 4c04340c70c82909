#include "gpu_step/on_gpu.h"

#include <set>

#include "base/log.h"
#include "gpu/gpu_arena.h"
#include "gpu/nccl_connection.h"
#include "gpu_step/gpu_buffers.h"
#include "group/discovery.h"
#include "strategy/wrapper.h"

namespace covey {
namespace {

using gpu::Gpu;

// The strategy within sees a model in the host's memory. Before each of its collective calls that gets what has
// changed on the GPU, and afterwards the GPU gets what the call has changed.
class OnGpu final : public Wrapper, public Recovery {
 public:
  OnGpu(const Group& group, ModelDescription model, const TrainingOptions& options, std::shared_ptr<GpuArena> twin,
        const MakeStrategy& make)
      : group_(group),
        twin_(std::move(twin)),
        buffers_(twin_->gpu(), model.buffers),
        is_synchronous_(is_synchronous(options)),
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
    inner_ = make(model, options);
    twin_->attach(arena());
    put_everything();
  }

  [[nodiscard]] GpuArena* gpu_arena() const override { return twin_.get(); }
  [[nodiscard]] bool is_on_gpu() const override { return true; }
  void use_stream(void* stream) override { twin_->gpu().use_stream(stream); }

  void gradient_ready(std::size_t parameter, bool known_finite) override {
    twin_->forget_copy(parameter);
    inner_->gradient_ready(parameter, known_finite);
  }
  void gradient_changed(std::size_t parameter) override {
    twin_->forget_copy(parameter);
    inner_->gradient_changed(parameter);
  }
  void gradient_dropped(std::size_t parameter) override {
    twin_->forget_copy(parameter);
    inner_->gradient_dropped(parameter);
  }

  void set_rules(std::vector<Rule> rules) override {
    for (std::size_t parameter = 0; parameter < std::min(rules.size(), is_trained_.size()); ++parameter)
      is_trained_[parameter] = is_trained_[parameter] || rules[parameter].kind != Rule::Kind::none;
    inner_->set_rules(std::move(rules));
  }
  void move_buffers(std::span<const std::span<std::byte>> places) override { buffers_.move(places); }

  void reduce_gradients() override {
    const bool is_news = !twin_->is_resident() && !gradients_are_reduced();
    if (is_news) fetch_gradients();
    inner_->reduce_gradients();
    if (is_news) put_gradients();
  }

  StepResult step() override {
    if (!twin_->is_resident()) twin_->fetch_gradients([&](std::size_t parameter) { return has_gradient(parameter); });
    return around_step([&] { return inner_->step(); }, true);
  }

  std::optional<StepResult> stand_in() override {
    const bool may_regroup = recovery() != nullptr;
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
    if (group_.rank() != 0 && recovery() == nullptr) return;
    fetch_everything();
    // NCCL's kernels leave anything behind when they are ended.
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

  Recovery* recovery() override { return inner_->recovery() != nullptr ? this : nullptr; }
  [[nodiscard]] bool must_recover() const override { return inner_->recovery()->must_recover(); }
  void take_part() override { inner_->recovery()->take_part(); }
  [[nodiscard]] bool is_current() const override { return inner_->recovery()->is_current(); }
  std::string recover(const Describe& describe) override {
    fetch_everything();
    forget_gradients();
    twin_->unpin();
    std::string snapshot = inner_->recovery()->recover(describe);
    put_everything();
    return snapshot;
  }

 private:
  [[nodiscard]] Strategy& inner() const override { return *inner_; }

  template <class Step>
  std::invoke_result_t<Step> around_step(Step step, bool only_trained_change) {
    const bool shares_buffers = !retired_ && (!twin_->is_resident() || group_.size() > 1);
    const bool was_reduced = gradients_are_reduced();
    if (!twin_->is_resident()) fetch_weights();
    if (shares_buffers) buffers_.fetch();
    auto result = step();
    if (shares_buffers) buffers_.put_changed();
    if (twin_->is_resident()) return result;
    if (has_own_optimizer_ && !was_reduced) put_gradients();
    forget_gradients();
    twin_->put(Arena::weights, [&](std::size_t parameter) {
      inner_->wait_for_weights(parameter);
      return is_trained_[parameter] || !is_synchronous_ || !only_trained_change;
    });
    return result;
  }

  void fetch_gradients() {
    twin_->fetch_gradients([&](std::size_t parameter) { return has_gradient(parameter); });
    twin_->gpu().finish(Gpu::side);
  }

  // The caller may then change them in ways that nobody sees, so they are fetched again.
  void put_gradients() {
    twin_->put(Arena::gradients, [&](std::size_t parameter) { return has_gradient(parameter); });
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

  // Returns copies of those that are neither in the arena nor buffers, such as another optimizer's parameters.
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
};

struct Seat {
  std::int32_t has_gpu = 0;
  std::int32_t may_use_nccl = 0;
  std::int32_t has_unsent_gradients = 0;
  std::int32_t nccl_version = 0;
  gpu::Identity identity{};
};

// Another optimizer's NCCL queue launches its exchanges once all workers have released them, which some may never do.
bool has_unsent_gradients(const Gpu& gpu) {
  const gpu::LaunchOrder& order = gpu::LaunchOrder::of(gpu.driver());
  const Deadline deadline(1);
  gpu.wait_until([&] { return order.unlaunched == 0 || deadline.passed(); });
  return order.unlaunched > 0;
}

Seat own_seat(const Communicator& communicator, const Gpu* gpu) {
  if (gpu == nullptr) return {};
  const bool may_use_nccl =
      !communicator.engine().settings().tls && (!get_variable("COVEY_NCCL") || is_on(get_variable, "COVEY_NCCL"));
  return {true, may_use_nccl, communicator.size() > 1 && has_unsent_gradients(*gpu), gpu->nccl_version(),
          gpu->identity()};
}

// Both ends of a transfer must agree on where gradients lie, so it is frozen if it is on any worker.
std::vector<bool> agree_on_frozen(const Group& group, const ModelDescription& model) {
  std::vector<std::uint8_t> is_frozen(model.is_frozen.begin(), model.is_frozen.end());
  is_frozen.resize(model.parameters.size());
  group.all_reduce(is_frozen, Op::max);
  return {is_frozen.begin(), is_frozen.end()};
}

// Empty if it can be resident.
std::string reason_to_stage(const Communicator& communicator, std::span<const Seat> seats,
                            const ModelDescription& model, const TrainingOptions& options) {
  std::set<gpu::Identity> gpus;
  for (const Seat& seat : seats) gpus.insert(seat.identity);
  const auto is_float32 = [](const Tensor& parameter) { return parameter.dtype == DType::float32; };
  if (!has_plan(options)) return "the strategy works in the hosts' memory";
  if (seats.size() == 1) return "";
  if (std::ranges::count(seats, 0, &Seat::has_gpu) > 0) return "some workers have no GPU";
  if (gpus.size() < seats.size()) return "some workers share a GPU";
  if (std::ranges::count(seats, 0, &Seat::may_use_nccl) > 0) return "COVEY_NCCL is 0, or TLS is on, which NCCL lacks";
  if (!options.layout.empty()) return "there is a layout";
  if (options.compression != Compression::none && !std::ranges::all_of(model.parameters, is_float32))
    return "only some parameters are float32 and can be compressed";
  const auto describe = [&](std::size_t rank) {
    const int version = seats[rank].nccl_version;
    return cat(communicator.name(static_cast<int>(rank)), " has NCCL ", version / 10000, ".", version / 100 % 100, ".",
               version % 100);
  };
  for (std::size_t rank = 1; rank < seats.size(); ++rank) {
    if (seats[rank].nccl_version != seats[0].nccl_version) return cat(describe(0), " and ", describe(rank));
  }
  if (std::ranges::count(seats, 1, &Seat::has_unsent_gradients) > 0)
    return "another optimizer's gradients are on their way between the GPUs; distribute before the first backward pass";
  return "";
}

}  // namespace

std::shared_ptr<std::byte> memory_of(const Strategy& strategy, Arena::Half half, std::size_t parameter) {
  if (GpuArena* const twin = strategy.gpu_arena()) return twin->memory(half, parameter);
  std::shared_ptr<std::byte> all = strategy.memory(half);
  return {all, all.get() + strategy.arena().offsets().at(parameter)};
}

std::unique_ptr<Strategy> on_its_device(const Group& group, const ModelDescription& model,
                                        const TrainingOptions& options, const MakeStrategy& make) {
  const std::shared_ptr<Communicator>& communicator = group.communicator();
  const auto gpu = Gpu::open(model.device, [weak = std::weak_ptr(communicator)] {
    if (const auto alive = weak.lock()) alive->engine().heed_interrupt();
  });
  const bool is_elastic = communicator->job && communicator->job->is_elastic();
  const std::array own = {own_seat(*communicator, gpu.get())};
  std::vector<Seat> seats(group.size());
  group.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(seats)));
  if (std::ranges::all_of(seats, [](const Seat& seat) { return seat.has_gpu == 0; })) return make(model, options);

  if (model.has_own_optimizer && is_synchronous(options) && std::ranges::count(seats, 0, &Seat::has_gpu) > 0)
    fail(
        "this optimizer would round differently on a GPU and on a CPU; to mix them, use SGD, Adam, AdamW, Adagrad or "
        "RMSprop");
  const TrainingOptions fitted = without_split_layers(options, "on a GPU");
  std::vector<bool> is_frozen = agree_on_frozen(group, model);
  std::string reason = is_elastic ? "the job is elastic" : reason_to_stage(*communicator, seats, model, options);
  std::unique_ptr<gpu::Fabric> fabric;
  if (reason.empty() && group.size() > 1) {
    const gpu::NcclConnection connection = gpu::connect_nccl(group, *gpu);
    if (connection.fabric != nullptr) {
      fabric = std::make_unique<gpu::Fabric>(group, *gpu, connection.fabric);
    } else {
      reason = connection.failure + "; NCCL_DEBUG=INFO tells more, and COVEY_NCCL=0 skips the attempt";
    }
  }
  if (group.rank() == 0 && !reason.empty()) log("gradients and weights pass through the hosts' memory, since ", reason);
  if (!gpu) return make(model, fitted);
  gpu->use_stream(model.stream);
  auto twin =
      std::make_shared<GpuArena>(gpu, model.parameters, std::move(is_frozen), reason.empty(), std::move(fabric));
  return std::make_unique<OnGpu>(group, model, fitted, std::move(twin), make);
}

}  // namespace covey
