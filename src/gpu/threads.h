#pragma once

#include <cmath>
#include <cstring>

#include "gpu/launch.h"
#include "kernels/codec.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define COVEY_LANES __device__ __forceinline__
#define COVEY_FLOAT16 __half
#else
#define COVEY_LANES inline
#define COVEY_FLOAT16 _Float16
#endif

/// What one thread of a GPU does. It also compiles for a CPU, where the tests run it thread by thread.
namespace covey::gpu::threads {

using kernels::Coefficients;

constexpr unsigned kPack = 4;
constexpr unsigned kWarp = 32;
constexpr unsigned kRun = kernels::kInt8Run;

// A thread's lanes are plain numbers.
// clang-format off
template <class T> COVEY_LANES T splat(T value) { return value; }
template <class T> COVEY_LANES T Add(T left, T right) { return left + right; }
template <class T> COVEY_LANES T Sub(T left, T right) { return left - right; }
template <class T> COVEY_LANES T Mul(T left, T right) { return left * right; }
template <class T> COVEY_LANES T Div(T left, T right) { return left / right; }
template <class T> COVEY_LANES T Max(T left, T right) { return left > right ? left : right; }
template <class T> COVEY_LANES T Sqrt(T value) { return std::sqrt(value); }
// clang-format on

#include "kernels/arithmetic.inc"
#include "kernels/int8.inc"

template <class To, class From>
COVEY_LANES To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct BFloat16 {
  BFloat16() = default;
  COVEY_LANES explicit BFloat16(float value) {
    const auto wide = same_bits<std::uint32_t>(value);
    bits = (value == value ? wide + 0x7fffU + (wide >> 16U & 1U) : wide | 0x400000U) >> 16U;
  }
  COVEY_LANES explicit operator float() const { return same_bits<float>(std::uint32_t{bits} << 16U); }

  std::uint16_t bits;
};

/// The values that one instruction loads.
template <class T>
struct alignas(sizeof(T) * kPack < 16 ? sizeof(T) * kPack : 16) Pack {
  T lane[kPack];
};

template <class Stored>
using Wide = std::conditional_t<sizeof(Stored) == sizeof(double), double, float>;

template <class To, class From>
COVEY_LANES Pack<To> convert(const Pack<From>& from) {
  Pack<To> to;
  for (unsigned lane = 0; lane < kPack; ++lane) to.lane[lane] = static_cast<To>(from.lane[lane]);
  return to;
}

template <class Stored, class T = Wide<Stored>>
COVEY_LANES Pack<T> load(const std::byte* values, std::uint64_t at) {
  const Pack<Stored> stored = *reinterpret_cast<const Pack<Stored>*>(values + at * sizeof(Stored));
  return convert<T>(stored);
}

template <class Stored, class T>
COVEY_LANES void store(const Pack<T>& pack, std::byte* values, std::uint64_t at) {
  *reinterpret_cast<Pack<Stored>*>(values + at * sizeof(Stored)) = convert<Stored>(pack);
}

COVEY_LANES bool is_skipped(const Launch& launch) { return launch.skip_flag != nullptr && *launch.skip_flag != 0; }

COVEY_LANES void hand_in(const Launch& launch, std::uint32_t block, const Sums& sums) {
  launch.sums[block] = sums;
  if (launch.skip_flag != nullptr && sums.whole > 0) *launch.skip_flag = 1;
}

/// One block's part of one job.
struct Task {
  COVEY_LANES Task(const Launch& launch, std::uint32_t block) {
    std::uint32_t low = 0;
    for (std::uint32_t high = launch.job_count; high - low > 1;) {
      const std::uint32_t middle = (low + high) / 2;
      (launch.jobs[middle].first_block <= block ? low : high) = middle;
    }
    job = launch.jobs + low;
    terms = launch.terms + job->first_term;
    begin = std::uint64_t{block - job->first_block} * kBlockElements;
    end = job->count - begin < kBlockElements ? job->count : begin + kBlockElements;
  }

  template <class Body>
  COVEY_LANES void for_each_pack(unsigned thread, Body body) const {
    for (std::uint64_t at = begin + thread * kPack; at < end; at += kBlockThreads * kPack) body(at);
  }

  template <class Body>
  COVEY_LANES void with_stored_type(Body body) const {
    switch (job->dtype) {
      case DType::float64: return body(double{});
      case DType::float16: return body(COVEY_FLOAT16{});
      case DType::bfloat16: return body(BFloat16{});
      default: return body(float{});
    }
  }

  template <class Stored>
  [[nodiscard]] COVEY_LANES Pack<Wide<Stored>> read(const Term& term, std::uint64_t at) const {
    if constexpr (std::is_same_v<Stored, float>) {
      if (term.form == Compression::bfloat16) return load<BFloat16>(term.values, at);
      if (term.form == Compression::int8) {
        const float scale = reinterpret_cast<const float*>(term.values + job->count)[at / kRun];
        Pack<float> steps = load<std::int8_t>(term.values, at);
        for (float& value : steps.lane) value = from_steps(value, scale);
        return steps;
      }
    }
    return load<Stored>(term.values, at);
  }

  /// Combines the terms in order, with the same rounding as kernels::combine().
  template <class Stored, class T = Wide<Stored>>
  [[nodiscard]] COVEY_LANES Pack<T> combined(std::uint64_t at) const {
    const Op op = job->op;
    Pack<T> result{};
    for (std::uint32_t index = 0, count = job->terms; index < count; ++index) {
      const Pack<T> values = read<Stored>(terms[index], at);
      const auto weight = static_cast<T>(terms[index].weight);
      for (unsigned lane = 0; lane < kPack; ++lane) {
        const T value = values.lane[lane];
        T& so_far = result.lane[lane];
        if (op == Op::sum) {
          so_far = add_product(value, weight, so_far);
        } else if (index == 0 || value != value || (op == Op::min ? value < so_far : value > so_far)) {
          so_far = value;
        }
      }
    }
    if (op == Op::sum) return result;
    for (T& value : result.lane) value = add_product(value, static_cast<T>(job->scale), T{});
    return result;
  }

  const KernelJob* job;
  const Term* terms;
  std::uint64_t begin;
  std::uint64_t end;
};

template <Rule::Kind kKind, class Stored, class T>
COVEY_LANES void update_by(const Task& task, unsigned thread, const Coefficients<T> with) {
  const KernelJob& job = *task.job;
  task.for_each_pack(thread, [&](std::uint64_t at) {
    // All loads come first, so that they are under way together.
    const Pack<T> before = load<Stored>(job.target, at);
    Pack<T> first = uses<kKind>(with, 0) ? load<T>(job.state[0], at) : Pack<T>{};
    Pack<T> second = uses<kKind>(with, 1) ? load<T>(job.state[1], at) : Pack<T>{};
    Pack<T> third = uses<kKind>(with, 2) ? load<T>(job.state[2], at) : Pack<T>{};
    Pack<T> values = task.combined<Stored>(at);
    for (unsigned lane = 0; lane < kPack; ++lane) {
      values.lane[lane] = next_weight<kKind>(with, values.lane[lane], before.lane[lane], first.lane[lane],
                                             second.lane[lane], third.lane[lane]);
    }
    if (uses<kKind>(with, 0)) store<T>(first, job.state[0], at);
    if (uses<kKind>(with, 1)) store<T>(second, job.state[1], at);
    if (uses<kKind>(with, 2)) store<T>(third, job.state[2], at);
    if (job.changes == nullptr) return store<Stored>(values, job.target, at);
    Pack<T> changes = load<T>(job.changes, at);
    for (unsigned lane = 0; lane < kPack; ++lane) changes.lane[lane] += values.lane[lane] - before.lane[lane];
    store<T>(changes, job.changes, at);
  });
}

template <class Stored, class T>
COVEY_LANES void update_with(const Task& task, unsigned thread, const Coefficients<T>& with) {
  switch (with.kind) {
    case Rule::Kind::sgd: return update_by<Rule::Kind::sgd, Stored>(task, thread, with);
    case Rule::Kind::adagrad: return update_by<Rule::Kind::adagrad, Stored>(task, thread, with);
    case Rule::Kind::rmsprop: return update_by<Rule::Kind::rmsprop, Stored>(task, thread, with);
    default: return update_by<Rule::Kind::adam, Stored>(task, thread, with);
  }
}

/// Doubles have a kernel of their own, since its registers would leave the other types fewer threads.
COVEY_LANES void update_doubles(const Task& task, unsigned thread) {
  if (task.job->dtype == DType::float64) update_with<double>(task, thread, task.job->wide);
}

COVEY_LANES void update_floats(const Task& task, unsigned thread) {
  task.with_stored_type([&]<class Stored>(Stored) {
    if constexpr (!std::is_same_v<Stored, double>) update_with<Stored>(task, thread, task.job->narrow);
  });
}

COVEY_LANES void combine(const Task& task, unsigned thread) {
  task.with_stored_type([&]<class Stored>(Stored) {
    task.for_each_pack(thread,
                       [&](std::uint64_t at) { store<Stored>(task.combined<Stored>(at), task.job->target, at); });
  });
}

COVEY_LANES Sums add_up(Kernel kernel, const Task& task, unsigned thread) {
  Sums sums;
  if (kernel == Kernel::fingerprint) {
    task.for_each_pack(thread, [&](std::uint64_t at) {
      const auto words = load<std::uint32_t, std::uint64_t>(task.terms->values, at);
      for (unsigned lane = 0; lane < kPack; ++lane) {
        std::uint64_t bits = ((at + lane) << 32U | words.lane[lane]) * 0xbf58476d1ce4e5b9ULL;
        bits = (bits ^ bits >> 31U) * 0x94d049bb133111ebULL;
        sums.whole += bits ^ bits >> 29U;
      }
    });
    return sums;
  }
  task.with_stored_type([&]<class Stored>(Stored) {
    task.for_each_pack(thread, [&](std::uint64_t at) {
      const auto values = task.combined<Stored>(at);
      for (const auto value : values.lane) {
        if (kernel == Kernel::squares) sums.real += static_cast<double>(value) * value;
        sums.whole += value * 0 == 0 ? 0 : 1;
      }
    });
  });
  return sums;
}

COVEY_LANES void encode_bfloat16(const Task& task, unsigned thread) {
  task.for_each_pack(thread,
                     [&](std::uint64_t at) { store<BFloat16>(task.combined<float>(at), task.job->target, at); });
}

/// A warp encodes a run of int8 in two passes. In between, its lanes take the largest of what the first returns: the
/// bits of a magnitude, which order as the magnitudes do, with NaN last.
COVEY_LANES std::uint32_t largest_of_run(const Task& task, std::uint64_t run, unsigned lane) {
  std::uint32_t largest = 0;
  for (std::uint64_t at = run + lane * kPack; at < run + kRun && at < task.end; at += kWarp * kPack) {
    const Pack<float> values = task.combined<float>(at);
    for (const float value : values.lane) largest = Max(largest, same_bits<std::uint32_t>(value) & 0x7fffffffU);
  }
  return largest;
}

COVEY_LANES void encode_run(const Task& task, std::uint64_t run, unsigned lane, std::uint32_t largest) {
  const float scale = scale_for(same_bits<float>(largest), same_bits<float>(largest) * 0);
  if (lane == 0) reinterpret_cast<float*>(task.job->target + task.job->count)[run / kRun] = scale;
  for (std::uint64_t at = run + lane * kPack; at < run + kRun && at < task.end; at += kWarp * kPack) {
    Pack<float> values = task.combined<float>(at);
    for (float& value : values.lane) value = scale == scale ? rintf(in_steps(value, scale)) : 0;
    store<std::int8_t>(values, task.job->target, at);
  }
}

}  // namespace covey::gpu::threads
