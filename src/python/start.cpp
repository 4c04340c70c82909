#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "base/log.h"
#include "base/openmp.h"
#include "base/termination.h"
#include "group/communicator.h"
#include "group/discovery.h"
#include "python/bindings.h"
#include "python/engine.h"

namespace covey::python {
namespace {

Group join(GroupOptions options) {
  options.interrupt = check_signals;
  const nb::gil_scoped_release released;
  return init(options);
}

struct Leaving {
  Group group;
  std::shared_ptr<Strategy> strategy;
};

// Python's atexit cannot tell the end of a script from sys.exit(1); the C library's on_exit is given the status.
void leave(int status, void* argument) {
  const std::unique_ptr<Leaving> leaving(static_cast<Leaving*>(argument));
  try {
    if (status != 0 && status != kTerminatedStatus) leaving->group.abort(cat("it exited with status ", status));
    while (status == 0 && leaving->strategy && leaving->strategy->stand_in()) continue;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's work is done, and the others report their own
                            // errors.
  }
  leaving->group.close();
}

}  // namespace

// Python runs signal handlers only on its main thread, and only when asked.
void check_signals() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void bind_start(nb::module_& module) {
  nb::class_<GroupOptions>(module, "Options")
      .def_rw("rank", &GroupOptions::rank)
      .def_rw("size", &GroupOptions::size)
      .def_rw("key", &GroupOptions::key)
      .def_ro("start_timeout", &GroupOptions::start_timeout);
  module.def("discover", [] { return discover(); });
  module.def("discover_settings", [] { return discover_settings(get_variable); });
  module.def("join", &join);
  module.def(
      "leave_at_exit",
      [](const Group& group, const Engine* last_trained) {
        if (group.communicator()->engine().is_forked_copy()) return;
        use_openmp_threads(false);  // OpenMP may shut down before the last steps.
        if (last_trained != nullptr) last_trained->strategy->retire();
        on_exit(leave, new Leaving{group, last_trained != nullptr ? last_trained->strategy : nullptr});
      },
      nb::arg("group"), nb::arg("last_trained").none());
  module.def("use_openmp_threads", [] { use_openmp_threads(true); });
  module.def("log", &log_line);
  module.def("keep_freed_memory", &net::keep_freed_memory);
  module.def("watch_for_sigterm", &watch_for_sigterm);
  module.attr("TERMINATED_STATUS") = kTerminatedStatus;
}

}  // namespace covey::python
