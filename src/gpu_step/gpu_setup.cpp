#include "gpu_step/gpu_setup.h"

#include <set>

#include "base/text.h"
#include "gpu/nccl_connection.h"
#include "group/discovery.h"

namespace covey {
namespace {

using gpu::Gpu;

// What each worker tells the others about its device.
struct DeviceReport {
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

DeviceReport own_device(const Communicator& communicator, const Gpu* gpu) {
  if (gpu == nullptr) return {};
  const bool may_use_nccl =
      !communicator.engine().settings().tls && (!get_variable("COVEY_NCCL") || is_on(get_variable, "COVEY_NCCL"));
  const bool has_peers = communicator.size() > 1;
  return {true, may_use_nccl, has_peers && has_unsent_gradients(*gpu),
          has_peers && may_use_nccl ? gpu->nccl_version() : 0, gpu->identity()};
}

// Both ends of a transfer must agree on where gradients lie, so a parameter that is frozen on any worker counts as
// frozen on all.
std::vector<bool> agree_on_frozen(const Group& group, const ModelDescription& model) {
  std::vector<std::uint8_t> is_frozen(model.is_frozen.begin(), model.is_frozen.end());
  is_frozen.resize(model.parameters.size());
  group.all_reduce(is_frozen, Op::max);
  return {is_frozen.begin(), is_frozen.end()};
}

// Returns why NCCL cannot be used, or an empty string.
std::string find_nccl_obstacle(const Communicator& communicator, std::span<const DeviceReport> devices) {
  std::set<gpu::Identity> gpus;
  for (const DeviceReport& device : devices) gpus.insert(device.identity);
  if (std::ranges::count(devices, 0, &DeviceReport::has_gpu) > 0) return "some workers have no GPU";
  if (gpus.size() < devices.size()) return "some workers share a GPU";
  if (std::ranges::count(devices, 0, &DeviceReport::may_use_nccl) > 0)
    return "COVEY_NCCL is 0, or TLS is on, which NCCL lacks";
  if (const auto lacking = std::ranges::find(devices, 0, &DeviceReport::nccl_version);
      lacking != devices.end() && devices.size() > 1)
    return cat(communicator.name(static_cast<int>(lacking - devices.begin())),
               " cannot load NCCL 2.14 or later as libnccl.so.2");
  const auto describe = [&](std::size_t rank) {
    const int version = devices[rank].nccl_version;
    return cat(communicator.name(static_cast<int>(rank)), " has NCCL ", version / 10000, ".", version / 100 % 100, ".",
               version % 100);
  };
  for (std::size_t rank = 1; rank < devices.size(); ++rank) {
    if (devices[rank].nccl_version != devices[0].nccl_version) return cat(describe(0), " and ", describe(rank));
  }
  if (std::ranges::count(devices, 1, &DeviceReport::has_unsent_gradients) > 0)
    return "another optimizer's gradients are on their way between the GPUs; distribute before the first backward pass";
  return "";
}

}  // namespace

GpuSetup::GpuSetup(const Group& group, const ModelDescription& model, Facts& facts)
    : group_(group), gpu_(Gpu::open(model.device, [weak = std::weak_ptr(group.communicator())] {
        if (const auto alive = weak.lock()) alive->engine().heed_interrupt();
      })) {
  const std::array own = {own_device(*group.communicator(), gpu_.get())};
  std::vector<DeviceReport> devices(group.size());
  group.all_gather(std::as_bytes(std::span(own)), std::as_writable_bytes(std::span(devices)));
  facts.gpu_workers = static_cast<int>(std::ranges::count(devices, 1, &DeviceReport::has_gpu));
  if (facts.gpu_workers == 0) return;
  facts.nccl_obstacle = find_nccl_obstacle(*group.communicator(), devices);
  is_frozen_ = agree_on_frozen(group, model);
}

bool GpuSetup::connect(Facts& facts) {
  if (group_.size() == 1) return true;
  const gpu::NcclConnection connection = gpu::connect_nccl(group_, *gpu_);
  if (connection.fabric == nullptr) {
    facts.nccl_obstacle = connection.failure + "; NCCL_DEBUG=INFO tells more, and COVEY_NCCL=0 skips the attempt";
    return false;
  }
  fabric_ = std::make_unique<gpu::Fabric>(group_, *gpu_, connection.fabric);
  return true;
}

std::unique_ptr<Strategy> GpuSetup::make_strategy(const ModelDescription& model, const Configuration& config,
                                                  const MakeOnHost& make) {
  if (!gpu_) return make(model);
  gpu_->use_stream(model.stream);
  auto twin = std::make_shared<GpuArena>(gpu_, model.parameters, is_frozen_, config.is_resident, std::move(fabric_));
  return make_on_gpu(group_, model, config, std::move(twin), make);
}

}  // namespace covey
