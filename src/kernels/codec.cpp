#include "kernels/codec.h"

#include <algorithm>

#include "base/elements.h"
#include "base/text.h"
#include "kernels/reduce.h"

#define COVEY_LANES HWY_INLINE

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/codec.cpp"
#include <hwy/foreach_target.h>  // Compiles the next block once per instruction set.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace covey::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, kCacheLine / sizeof(float)>;
using Bytes = hn::Rebind<std::int8_t, Floats>;

HWY_INLINE hn::Vec<Floats> splat(float value) { return hn::Set(Floats(), value); }

#include "kernels/int8.inc"

float quantise(const float* values, std::size_t count, std::int8_t* to) {
  const Floats tag;
  auto largest = hn::Zero(tag);
  auto poison = hn::Zero(tag);
  for (std::size_t i = 0; i < count; i += hn::Lanes(tag)) {
    const auto value = hn::LoadU(tag, values + i);
    largest = hn::Max(largest, hn::Abs(value));
    poison = hn::Add(poison, hn::Sub(value, value));
  }
  const float scale = scale_for(hn::GetLane(hn::MaxOfLanes(tag, largest)), hn::GetLane(hn::SumOfLanes(tag, poison)));
  for (std::size_t i = 0; i < count; i += hn::Lanes(tag)) {
    const auto steps = hn::NearestInt(in_steps(hn::LoadU(tag, values + i), scale));
    hn::StoreU(hn::DemoteTo(Bytes(), steps), Bytes(), to + i);
  }
  return scale;
}

void restore(const std::int8_t* from, float scale, std::size_t count, float* values) {
  const Floats tag;
  for (std::size_t i = 0; i < count; i += hn::Lanes(tag)) {
    const auto steps = hn::PromoteTo(hn::RebindToSigned<Floats>(), hn::LoadU(Bytes(), from + i));
    hn::StoreU(from_steps(hn::ConvertTo(tag, steps), scale), tag, values + i);
  }
}

}  // namespace covey::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace covey::kernels {

HWY_EXPORT(quantise);
HWY_EXPORT(restore);

constexpr std::size_t kRun = kInt8Run;

namespace {

bool is_int8(Compression codec) {
  switch (codec) {
    case Compression::bfloat16: return false;
    case Compression::int8: return true;
    case Compression::none:
    case Compression::powersgd: break;
  }
  fail("only bfloat16 and int8 encode single values");
}

}  // namespace

// In int8, the scales follow the values.
std::size_t encoded_bytes(Compression form, std::size_t count) {
  return is_int8(form) ? count + ceil_div(count, kRun) * sizeof(float) : 2 * count;
}

void encode(Compression form, const float* values, std::size_t count, std::byte* to) {
  if (!is_int8(form)) return narrow(DType::bfloat16, values, to, count);
  auto* const scales = reinterpret_cast<float*>(to + count);
  for (std::size_t first = 0; first < count; first += kRun) {
    scales[first / kRun] = HWY_DYNAMIC_DISPATCH(quantise)(values + first, std::min(kRun, count - first),
                                                          reinterpret_cast<std::int8_t*>(to) + first);
  }
}

void decode(Compression form, const std::byte* from, std::size_t count, float* values) {
  if (!is_int8(form)) return widen(DType::bfloat16, from, values, count);
  const auto* const scales = reinterpret_cast<const float*>(from + count);
  for (std::size_t first = 0; first < count; first += kRun) {
    HWY_DYNAMIC_DISPATCH(restore)(reinterpret_cast<const std::int8_t*>(from) + first, scales[first / kRun],
                                  std::min(kRun, count - first), values + first);
  }
}

}  // namespace covey::kernels
#endif
