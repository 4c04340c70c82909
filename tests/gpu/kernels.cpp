// The GPU's kernels must give the bits of the CPU's. With "bench COUNT", it times the fused pass against a copy.
#include <cstring>
#include <iostream>
#include <random>

#include "base/elements.h"
#include "base/text.h"
#include "base/time.h"
#include "gpu/gpu.h"
#include "kernels/codec.h"
#include "kernels/reduce.h"
#include "kernels/update.h"
#include "net/memory.h"

namespace covey {
namespace {

using gpu::Gpu;
using gpu::Kernel;

// More than two blocks, and it ends within a run of int8.
constexpr std::size_t kCount = 2 * gpu::kBlockElements + 352;
constexpr std::size_t kBytes = kCount * sizeof(double);

// The same values on both sides.
struct Twins {
  explicit Twins(Gpu& owner) : gpu(owner), on_host(net::Memory::make_private(kBytes)), on_gpu(gpu.allocate(kBytes)) {}
  Twins(Gpu& owner, DType dtype, unsigned seed) : Twins(owner) {
    std::mt19937 random(seed);
    std::vector<float> values(kCount);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    if (is_half(dtype)) kernels::narrow(dtype, values.data(), host(), kCount);
    if (dtype == DType::float32) std::ranges::copy(values, floats());
    if (dtype == DType::float64) std::ranges::copy(values, reinterpret_cast<double*>(host()));
    upload();
  }

  [[nodiscard]] std::byte* host() const { return on_host->data(); }
  [[nodiscard]] float* floats() const { return reinterpret_cast<float*>(host()); }
  void upload() const { gpu.copy_now(on_gpu.get(), host(), kBytes); }
  void expect_alike(const std::string& what) const {
    std::vector<std::byte> theirs(kBytes);
    gpu.copy_now(theirs.data(), on_gpu.get(), kBytes, gpu.mark(Gpu::side));
    if (std::memcmp(theirs.data(), host(), kBytes) != 0) fail(what, " differs from the CPU's");
  }

  Gpu& gpu;
  std::shared_ptr<net::Memory> on_host;
  std::shared_ptr<std::byte> on_gpu;
};

void check_update(Gpu& gpu, const Rule& rule, DType dtype, Op op) {
  const Twins weights(gpu, dtype, 0);
  const std::array state = {Twins(gpu), Twins(gpu), Twins(gpu)};
  const std::string what = cat(name_of(rule.kind), " in ", name_of(dtype), " with ", name_of(op));
  gpu::KernelJobs jobs;
  for (unsigned step = 1; step <= 3; ++step) {
    const std::array gradients = {Twins(gpu, dtype, step), Twins(gpu, dtype, 10 + step)};
    const std::array<kernels::Term, 2> on_host = {{{gradients[0].host(), 0.3}, {gradients[1].host(), 0.7}}};
    const std::array<gpu::Term, 2> on_gpu = {{{gradients[0].on_gpu.get(), 0.3}, {gradients[1].on_gpu.get(), 0.7}}};
    const kernels::Gradient gradient{dtype, kCount, op, on_host, 0.9};
    gpu::KernelJob job{weights.on_gpu.get(), kCount, dtype, op, gradient.scale};
    for (std::size_t slot = 0; slot < kStateSlots; ++slot) job.state[slot] = state[slot].on_gpu.get();
    kernels::update(rule, gradient, {weights.host(), {}, {state[0].host(), state[1].host(), state[2].host()}, step});
    jobs.add({.target = weights.on_gpu.get()}, {});
    jobs.add_update(job, on_gpu, rule, step);
    gpu.launch(Gpu::side, Kernel::update, jobs);
    jobs.add(job, on_gpu);
    const double squares = gpu::Tally(gpu).total(Gpu::side, Kernel::squares, jobs).real;
    if (std::abs(squares / kernels::squared_norm(gradient) - 1) > 1e-5) fail("the norm for ", what, " is wrong");
  }
  weights.expect_alike(what);
  for (const Twins& slot : state) slot.expect_alike("the state of " + what);
}

void check_codec(Gpu& gpu, Compression form) {
  const Twins values(gpu, DType::float32, 0);
  std::fill_n(values.floats(), kernels::kInt8Run, 0);
  values.upload();
  const Twins encoded(gpu);
  const Twins decoded(gpu);
  kernels::encode(form, values.floats(), kCount, encoded.host());
  kernels::decode(form, encoded.host(), kCount, decoded.floats());
  gpu::KernelJobs jobs;
  jobs.add({.target = encoded.on_gpu.get(), .count = kCount, .form = form}, {{values.on_gpu.get()}});
  gpu.launch(Gpu::side, Kernel::encode, jobs);
  jobs.add({decoded.on_gpu.get(), kCount}, {{encoded.on_gpu.get(), 1, form}});
  gpu.launch(Gpu::side, Kernel::combine, jobs);
  encoded.expect_alike("an encoding");
  decoded.expect_alike("a decoding");
}

void check_scans(Gpu& gpu) {
  const Twins values(gpu, DType::float32, 0);
  const auto scan = [&](Kernel kernel) {
    values.upload();
    gpu::KernelJobs jobs;
    jobs.add({.count = kCount}, {{values.on_gpu.get()}});
    return gpu::Tally(gpu).total(Gpu::side, kernel, jobs).whole;
  };
  const std::uint64_t before = scan(Kernel::fingerprint);
  if (scan(Kernel::count_not_finite) != 0 || scan(Kernel::fingerprint) != before)
    fail("a scan finds what is not there");
  std::swap(values.floats()[1], values.floats()[kCount - 1]);
  if (scan(Kernel::fingerprint) == before) fail("a fingerprint misses a swap");
  values.floats()[5] = std::numeric_limits<float>::quiet_NaN();
  values.floats()[kCount - 2] = -std::numeric_limits<float>::infinity();
  if (scan(Kernel::count_not_finite) != 2) fail("a scan misses what is not finite");
}

void check(Gpu& gpu) {
  Rule ascent = Adagrad{.lr_decay = 0.1, .initial_accumulator_value = 0.5};
  ascent.maximize = true;
  const std::array<Rule, 8> rules = {SGD{},
                                     SGD{.momentum = 0.9, .dampening = 0.1, .weight_decay = 0.1},
                                     SGD{.momentum = 0.9, .nesterov = true},
                                     Adam{.weight_decay = 0.1, .amsgrad = true},
                                     AdamW{},
                                     ascent,
                                     RMSprop{},
                                     RMSprop{.momentum = 0.5, .centered = true}};
  for (const DType dtype : {DType::float32, DType::float64, DType::float16, DType::bfloat16}) {
    for (const Rule& rule : rules) check_update(gpu, rule, dtype, Op::sum);
    for (const Op op : {Op::min, Op::max}) check_update(gpu, AdamW{}, dtype, op);
  }
  for (const Compression form : {Compression::bfloat16, Compression::int8}) check_codec(gpu, form);
  check_scans(gpu);
  std::cout << "the kernels agree\n";
}

// In bytes read and written. AdamW reads four numbers for each weight, and writes three.
void bench(Gpu& gpu, std::size_t count) {
  constexpr int kRepeats = 20;
  const std::size_t bytes = count * sizeof(float);
  const std::array memory = {gpu.allocate(bytes), gpu.allocate(bytes), gpu.allocate(bytes), gpu.allocate(bytes)};
  // Zeros would take the slow way through a square root and a division.
  const Twins values(gpu, DType::float32, 0);
  for (std::size_t at = 0; at < count; at += kCount)
    gpu.copy(Gpu::side, memory[0].get() + at * sizeof(float), values.on_gpu.get(),
             std::min(kCount, count - at) * sizeof(float));
  const auto gigabytes_a_second = [&](double passes, const std::function<void()>& work) {
    work();
    gpu.finish(Gpu::side);
    const auto began = Clock::now();
    for (int repeat = 0; repeat < kRepeats; ++repeat) work();
    gpu.finish(Gpu::side);
    return kRepeats * passes * static_cast<double>(bytes) / seconds_since(began) / 1e9;
  };
  const double copying = gigabytes_a_second(2, [&] { gpu.copy(Gpu::side, memory[1].get(), memory[0].get(), bytes); });
  gpu::KernelJobs jobs;
  std::int64_t step = 0;
  const double updating = gigabytes_a_second(7, [&] {
    jobs.add_update({.target = memory[1].get(), .count = count, .state = {memory[2].get(), memory[3].get()}},
                    std::array{gpu::Term{memory[0].get()}}, AdamW{}, ++step);
    gpu.launch(Gpu::side, Kernel::update, jobs);
  });
  std::cout << R"({"copy": )" << copying << R"(, "adamw": )" << updating << "}\n";
}

}  // namespace
}  // namespace covey

int main(int argc, char** argv) try {
  using namespace covey;
  const auto gpu = Gpu::open({Device::Type::cuda, 0}, {});
  argc > 2 ? bench(*gpu, round_up(std::stoull(argv[2]), kCacheLine)) : check(*gpu);
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
