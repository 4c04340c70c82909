#pragma once

#include <nanobind/nanobind.h>

/// The module covey._core. It knows no framework: arrays come through DLPack, and a model's tensors as addresses.
namespace covey::python {

namespace nb = nanobind;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Throws if a Python signal handler has raised an exception. Waits outside Python call it.
void check_signals();

void bind_cluster(nb::module_& module);
void bind_group(nb::module_& module);
void bind_layers(nb::module_& module);
void bind_pipeline(nb::module_& module);
void bind_safetensors(nb::module_& module);
void bind_start(nb::module_& module);
void bind_training(nb::module_& module);

}  // namespace covey::python
