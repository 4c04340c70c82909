#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "pipeline/micro_batches.h"
#include "pipeline/pipeline.h"
#include "python/arrays.h"
#include "python/bindings.h"

namespace covey::python {
namespace {

using pipeline::Mailbox;
using pipeline::Rehearsal;
using pipeline::Stages;
using pipeline::Task;
using pipeline::Unit;
using Part = nb::ndarray<const std::uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void bind_rehearsal(nb::module_& module) {
  nb::class_<Unit>(module, "Unit")
      .def(nb::init<>())
      .def_rw("name", &Unit::name)
      .def_rw("parameters", &Unit::parameters)
      .def_rw("seconds", &Unit::seconds)
      .def_rw("input_bytes", &Unit::input_bytes)
      .def_rw("activation_bytes", &Unit::activation_bytes)
      .def_rw("is_movable", &Unit::is_movable)
      .def_rw("may_begin_stage", &Unit::may_begin_stage)
      .def_rw("is_second_half", &Unit::is_second_half)
      .def_rw("is_recomputed", &Unit::is_recomputed);
  nb::class_<Rehearsal::Use>(module, "Use").def(nb::init<double, double, double, bool>());
  nb::class_<Rehearsal>(module, "Rehearsal")
      .def(nb::init<>())
      .def_rw("units", &Rehearsal::units)
      .def_rw("uses", &Rehearsal::uses)
      .def_rw("rows", &Rehearsal::rows)
      .def_rw("row_bytes", &Rehearsal::row_bytes)
      .def_rw("rehearsed_rows", &Rehearsal::rehearsed_rows)
      .def_rw("seconds", &Rehearsal::seconds)
      .def_rw("seconds_of_one", &Rehearsal::seconds_of_one)
      .def_rw("couples_rows", &Rehearsal::couples_rows)
      .def_rw("obstacle", &Rehearsal::obstacle);
}

void bind_schedule(nb::module_& module) {
  nb::enum_<Task::Kind>(module, "TaskKind")
      .value("START", Task::Kind::start)
      .value("FORWARD", Task::Kind::forward)
      .value("BACKWARD", Task::Kind::backward)
      .value("LAST_BACKWARD", Task::Kind::last_backward);
  nb::class_<Task>(module, "Task").def(nb::init<Task::Kind, int>());
  module.attr("WEIGHT_GRADIENT") = pipeline::kWeightGradient;
  module.attr("WAIT") = pipeline::kWait;
  nb::class_<Stages>(module, "Stages")
      .def_ro("pipelines", &Stages::pipelines)
      .def_ro("of_unit", &Stages::of_unit)
      .def_ro("micro_batches", &Stages::micro_batches)
      .def("pipeline_of", [](const Stages& stages, int rank) { return plan::pipeline_of(stages.pipelines, rank); })
      .def("parts_of_shares", [](const Stages& stages, const std::vector<std::int64_t>& rows,
                                 int rank) { return pipeline::parts_of_shares(stages, rows, rank); })
      .def("next_task", [](const Stages& stages, const std::vector<Task>& ready, int in_flight, double deferred_bytes) {
        return pipeline::next_task(ready, {in_flight, deferred_bytes}, stages.limits);
      });
}

void bind_mailbox(nb::module_& module) {
  nb::class_<Mailbox>(module, "Mailbox")
      .def("send",
           [](Mailbox& mailbox, int rank, const std::vector<Part>& parts) {
             std::vector<std::span<const std::byte>> spans;
             spans.reserve(parts.size());
             for (const Part& part : parts) spans.push_back(std::as_bytes(std::span(part.data(), part.size())));
             mailbox.send(rank, spans);
           })
      .def("receive",
           [](Mailbox& mailbox, bool may_wait) -> std::optional<std::pair<int, Bytes>> {
             const auto message = [&] {
               const nb::gil_scoped_release released;
               return mailbox.receive(may_wait);
             }();
             if (!message) return std::nullopt;
             return std::pair(message->sender, lend_bytes(message->bytes));
           })
      .def("close", &Mailbox::close, WithoutGil());
  module.attr("CACHE_LINE") = kCacheLine;
}

}  // namespace

void bind_pipeline(nb::module_& module) {
  bind_rehearsal(module);
  bind_schedule(module);
  bind_mailbox(module);
  nb::class_<PassReport>(module, "PassReport")
      .def(nb::init<double, double, double>())
      .def_ro("samples", &PassReport::samples)
      .def_ro("rows", &PassReport::rows);
  module.def("mean_loss", [](const std::vector<PassReport>& reports) { return mean_loss(reports); });
  nb::class_<Pipeline::GradientNorm>(module, "GradientNorm")
      .def_ro("exists", &Pipeline::GradientNorm::exists)
      .def_ro("norm", &Pipeline::GradientNorm::norm);
  nb::class_<Pipeline>(module, "Pipeline")
      .def("group", [](const Pipeline& pipeline) { return pipeline.group(); })
      .def("awaits_rehearsal", [](const Pipeline& pipeline) { return pipeline.planner().awaits_rehearsal(); })
      .def("stages", [](const Pipeline& pipeline) { return pipeline.planner().stages(); })
      .def("is_too_large", [](const Pipeline& pipeline) { return pipeline.planner().is_too_large(); })
      .def(
          "plan", [](Pipeline& pipeline, const Rehearsal& rehearsal) { pipeline.planner().plan(rehearsal); },
          WithoutGil())
      .def(
          "plan_for_memory",
          [](Pipeline& pipeline, const Rehearsal& sizes) { pipeline.planner().plan_for_memory(sizes); }, WithoutGil())
      .def(
          "declines", [](Pipeline& pipeline, const std::string& reason) { return pipeline.planner().declines(reason); },
          WithoutGil())
      .def("open_mailbox", &Pipeline::open_mailbox)
      .def("count_call", &Pipeline::count_call)
      .def("calls", &Pipeline::calls)
      .def("seconds_waited", &Pipeline::seconds_waited)
      .def("share_norms", &Pipeline::share_norms, WithoutGil())
      .def("note_scaling", &Pipeline::note_scaling)
      .def("is_staged", &Pipeline::is_staged)
      .def("holds", &Pipeline::holds)
      .def("lend", &Pipeline::lend, WithoutGil())
      .def("release", &Pipeline::release)
      .def("refuse_if_too_large", &Pipeline::refuse_if_too_large);
}

}  // namespace covey::python
