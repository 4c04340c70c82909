// The three functions that the kernels need of libhwy, for the portable wheel. conda-forge's libhwy needs GCC 12's
// run-time library, which systems as old as glibc 2.28 do not have.
#include <hwy/targets.h>

#include <atomic>

namespace hwy {
namespace {

std::atomic<std::int64_t> disabled = 0;

}  // namespace

ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}

std::int64_t SupportedTargets() {
  std::int64_t targets = 0;
  if (__builtin_cpu_supports("aes") && __builtin_cpu_supports("pclmul")) {
    if (__builtin_cpu_supports("x86-64-v2")) targets |= HWY_SSE4;
    if (__builtin_cpu_supports("x86-64-v3")) targets |= HWY_AVX2;
    if (__builtin_cpu_supports("x86-64-v4")) targets |= HWY_AVX3;
  }
  return HWY_STATIC_TARGET | (targets & ~disabled);
}

void DisableTargets(std::int64_t disabled_targets) {
  disabled = disabled_targets;
  GetChosenTarget().DeInit();
}

}  // namespace hwy
