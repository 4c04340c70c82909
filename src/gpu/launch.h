#pragma once

#include "covey/buffer.h"
#include "covey/training.h"
#include "kernels/coefficients.h"

/// What a GPU's kernels are given. One launch does many *jobs*, each on a run of whole cache lines, so that a model of
/// any number of tensors takes one launch.
namespace covey::gpu {

constexpr unsigned kBlockThreads = 256;
constexpr unsigned kBlockElements = 4096;

/// Each kernel works on the combination of a job's terms. The last three only add up `Sums`.
enum class Kernel : std::uint8_t { update, combine, encode, squares, count_not_finite, fingerprint };

struct Term {
  const std::byte* values = nullptr;
  double weight = 1;
  Compression form = Compression::none;
};

struct KernelJob {
  std::byte* target = nullptr;  ///< Weights to update, or where the combination goes.
  std::uint64_t count = 0;
  DType dtype = DType::float32;
  Op op = Op::sum;
  double scale = 1;
  Compression form = Compression::none;  ///< The form that `encode` produces.
  std::byte* state[kStateSlots] = {};
  std::byte* changes = nullptr;  ///< If given, an update adds its change here and leaves the weights alone.
  kernels::Coefficients<float> narrow;
  kernels::Coefficients<double> wide;

  std::uint32_t first_block = 0;
  std::uint32_t first_term = 0;
  std::uint32_t terms = 0;
};

struct Sums {
  double real = 0;
  std::uint64_t whole = 0;

  void add(const Sums& other) {
    real += other.real;
    whole += other.whole;
  }
};

struct Launch {
  Kernel kernel = Kernel::combine;
  bool has_doubles = false;
  std::uint32_t blocks = 0;
  std::uint32_t job_count = 0;
  const KernelJob* jobs = nullptr;
  const Term* terms = nullptr;
  Sums* sums = nullptr;  ///< Each block has one.
  /// If given, a count that finds anything sets it, and an update does nothing once it is set.
  std::uint32_t* skip_flag = nullptr;
};

}  // namespace covey::gpu
