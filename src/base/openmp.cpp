#include "base/openmp.h"

#include <dlfcn.h>

#include <atomic>

namespace covey {
namespace {

// GNU's, LLVM's and Intel's run-time libraries all have this entry. Covey links none, so that it gets the framework's
// own.
using Parallel = void(void (*function)(void*), void* argument, unsigned threads, unsigned flags);
std::atomic<Parallel*> parallel = nullptr;

}  // namespace

void use_openmp_threads(bool use) {
  parallel = use ? reinterpret_cast<Parallel*>(dlsym(RTLD_DEFAULT, "GOMP_parallel")) : nullptr;
}

bool run_on_openmp_threads(std::function<void()> body) {
  Parallel* const run = parallel;
  // The team has its usual size, since GNU's library ends the threads that a smaller one leaves out.
  if (run != nullptr) run([](void* given) { (*static_cast<std::function<void()>*>(given))(); }, &body, 0, 0);
  return run != nullptr;
}

}  // namespace covey
