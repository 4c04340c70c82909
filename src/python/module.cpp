#include "base/termination.h"
#include "covey/error.h"
#include "python/bindings.h"

NB_MODULE(_core, module) {
  using namespace covey::python;
  // What is alive at exit is left alone on purpose: see leave_at_exit.
  nb::set_leak_warnings(false);
  const nb::exception<covey::Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<covey::PeerError> peer_error(module, "PeerError", error);
  const nb::exception<covey::MismatchError> mismatch_error(module, "MismatchError", error);
  error.attr("__doc__") = "Anything Covey refuses or cannot finish. The message names the cause.";
  peer_error.attr("__doc__") = "Another rank died, froze, left or gave up. The group cannot be used again.";
  mismatch_error.attr("__doc__") = "Ranks made different calls. The group cannot be used again.";
  covey::end_process_by_throwing();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const covey::ExitRequest& request) {
      PyErr_SetObject(PyExc_SystemExit, nb::int_(request.status).ptr());
    }
  });
  module.attr("version") = COVEY_VERSION;
  bind_group(module);
  bind_layers(module);
  bind_cluster(module);
  bind_pipeline(module);
  bind_safetensors(module);
  bind_training(module);
  bind_start(module);
}
