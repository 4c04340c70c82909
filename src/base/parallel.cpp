#include "base/parallel.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <mutex>

#include "base/openmp.h"
#include "base/time.h"

namespace covey {
namespace {

// One call of run_in_pool(). It lives on the caller's stack.
struct Loop {
  const std::function<void(std::size_t, std::size_t)>& body;
  std::size_t threads;
  std::size_t count;
  std::size_t joined = 0;  // The pool's mutex guards this.
  std::atomic<std::size_t> helping = 0;
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> has_failed = false;
  std::exception_ptr failure;

  void work(std::size_t thread) {
    try {
      for (std::size_t index = next++; index < count; index = next++) body(thread, index);
    } catch (...) {
      next = count;
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }
};

// The caller never waits for a helper that has not begun, so a helper that gets no core costs nothing.
class Pool {
 public:
  void run(Loop& loop) {
    const bool is_shared = share(loop);
    loop.work(0);
    if (!is_shared) return;
    {
      const std::scoped_lock lock(mutex_);
      loop_ = nullptr;
    }
    while (loop.helping > 0) std::this_thread::yield();
  }

 private:
  // Returns false if the pool is busy with another thread's loop.
  bool share(Loop& loop) {
    const std::scoped_lock lock(mutex_);
    if (loop_ != nullptr) return false;
    for (; helpers_ + 1 < loop.threads; ++helpers_) start_background_thread([this] { help(); }).detach();
    loop_ = &loop;
    ++loops_;
    wake_.notify_all();
    return true;
  }

  [[noreturn]] void help() {
    // An update runs one loop for each parameter, so the next one usually comes sooner than a sleeper could wake.
    constexpr double kSpinSeconds = 50e-6;
    for (std::uint64_t seen = 0;;) {
      for (const Deadline deadline(kSpinSeconds); loops_ == seen && !deadline.passed();) continue;
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return loops_ != seen; });
      seen = loops_;
      Loop* const loop = loop_;
      if (loop == nullptr || loop->joined + 1 == loop->threads) continue;
      const std::size_t thread = ++loop->joined;
      ++loop->helping;
      lock.unlock();
      loop->work(thread);
      --loop->helping;
    }
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  Loop* loop_ = nullptr;
  std::atomic<std::uint64_t> loops_ = 0;
  std::size_t helpers_ = 0;
};

// It is never destroyed, since a job's last steps may come while the process exits. A forked child has none of the
// threads, so it starts a pool of its own.
Pool& pool() {
  static Pool* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new Pool; });
    return new Pool;
  }();
  return *current;
}

}  // namespace

std::thread start_background_thread(std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  std::thread thread(std::move(body));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

void run_in_pool(std::size_t threads, std::size_t count, const std::function<void(std::size_t, std::size_t)>& body) {
  Loop loop{body, threads, count};
  std::atomic<std::size_t> next_thread = 0;
  const bool has_run = run_on_openmp_threads([&] {
    if (const std::size_t thread = next_thread++; thread < loop.threads) loop.work(thread);
  });
  if (!has_run) pool().run(loop);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace covey
