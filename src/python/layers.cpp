#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/text.h"
#include "layers/linear.h"
#include "python/arrays.h"
#include "python/bindings.h"
#include "python/engine.h"

namespace covey::python {
namespace {

using Given = nb::ndarray<nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Array = nb::ndarray<nb::numpy, nb::ndim<2>>;
using Pass = SplitLayers::Pass;

Matrix borrow(const Given& array) {
  const bool is_double = array.dtype() == nb::dtype<double>();
  const bool is_number = array.dtype() == nb::dtype<std::int64_t>();
  if (!is_double && !is_number && array.dtype() != nb::dtype<float>())
    fail("a layer's arrays must be float32, float64 or int64");
  return {static_cast<std::byte*>(array.data()), array.shape(0), array.shape(1),
          is_number   ? DType::int64
          : is_double ? DType::float64
                      : DType::float32};
}

Array lend(const Matrix& matrix) {
  return {matrix.data,
          {matrix.rows, matrix.columns},
          owner_of(matrix),
          {},
          matrix.dtype == DType::float64 ? nb::dtype<double>() : nb::dtype<float>()};
}

template <class Action>
auto without_gil(Action action) {
  const nb::gil_scoped_release released;
  return action();
}

SplitLayers::Multiply through(nb::handle multiply) {
  return [multiply](const Matrix& left, const Matrix& right, bool transposed, const Matrix& out) {
    const nb::gil_scoped_acquire gil;
    multiply(lend(left), lend(right), transposed, lend(out));
  };
}

void bind_whole_layers(nb::module_& module) {
  using Outcome = WholeLayers::Outcome;
  nb::enum_<Outcome>(module, "Outcome")
      .value("DECLINED", Outcome::declined)
      .value("FACTORS", Outcome::factors)
      .value("WRITTEN", Outcome::written);
  const nb::class_<Matrix> entered(module, "Entered");
  nb::class_<WholeLayers>(module, "WholeLayers")
      .def("sends_factors", &WholeLayers::sends_factors)
      .def("hurries_other_uses", &WholeLayers::hurries_other_uses)
      .def("watches", &WholeLayers::watches)
      .def("note_feeds", &WholeLayers::note_feeds)
      .def("note_other_use", &WholeLayers::note_other_use)
      .def("fold", &WholeLayers::fold)
      .def("enter_linear",
           [](WholeLayers& layers, std::size_t parameter, const Given& input) {
             return without_gil([&] { return layers.enter_linear(parameter, borrow(input)); });
           })
      .def("leave_linear",
           [](WholeLayers& layers, std::size_t parameter, const Matrix& input, const Given& gradient,
              bool passes_back) { return layers.leave_linear(parameter, input, borrow(gradient), passes_back); })
      .def("leave_embedding", [](WholeLayers& layers, std::size_t parameter, const Given& input, const Given& gradient,
                                 std::int64_t padding, bool adds) {
        return layers.leave_embedding(parameter, borrow(input), borrow(gradient), padding, adds);
      });
}

void bind_split_layers(nb::module_& module) {
  nb::class_<Pass>(module, "Pass")
      .def_ro("output_is_shared", &Pass::output_is_shared)
      .def_ro("added_bias", &Pass::added_bias)
      .def_ro("units", &Pass::units)
      .def_ro("own_rows", &Pass::own_rows)
      .def_ro("member", &Pass::member)
      .def("let_go", [](Pass& pass) { pass.input = {}; });
  nb::class_<SplitLayers>(module, "SplitLayers")
      .def("is_split", &SplitLayers::is_split)
      .def("runs", &SplitLayers::runs)
      .def("bias_of", &SplitLayers::bias_of)
      .def("accepts", &SplitLayers::accepts)
      .def("gather", &SplitLayers::gather, WithoutGil())
      .def(
          "forward",
          [](SplitLayers& layers, std::size_t parameter, const Given& input, const Pass* source, bool with_bias,
             bool trains, nb::handle multiply) {
            auto [output, pass] = without_gil([&] {
              return layers.forward(parameter, borrow(input), {source, with_bias, trains}, through(multiply));
            });
            return std::pair(lend(output), std::move(pass));
          },
          nb::arg("parameter"), nb::arg("input"), nb::arg("source").none(), nb::arg("with_bias"), nb::arg("trains"),
          nb::arg("multiply"))
      .def("backward",
           [](SplitLayers& layers, const Pass& pass, const Given& gradient, bool of_input, bool of_weight, bool of_bias,
              nb::handle multiply) {
             const Matrix result = without_gil([&] {
               return layers.backward(pass, borrow(gradient), of_input, of_weight, of_bias, through(multiply));
             });
             return result.keeper ? std::optional(lend(result)) : std::nullopt;
           })
      .def("to_own",
           [](SplitLayers& layers, const Pass& pass, const Given& shared) {
             return lend(without_gil([&] { return layers.to_own(pass, borrow(shared)); }));
           })
      .def("to_shared", [](SplitLayers& layers, const Pass& pass, const Given& own) {
        return lend(without_gil([&] { return layers.to_shared(pass, borrow(own)); }));
      });
}

void bind_plan(nb::module_& module) {
  nb::class_<LayerPlan>(module, "LayerPlan")
      .def_ro("layer", &LayerPlan::layer)
      .def_ro("choice", &LayerPlan::choice)
      .def_ro("bytes", &LayerPlan::bytes)
      .def_ro("seconds", &LayerPlan::seconds)
      .def_ro("memory", &LayerPlan::memory);
  nb::class_<PlanSummary>(module, "Plan",
                          "How each layer is exchanged, and what a step should cost. It prints as a table.")
      .def_ro("layers", &PlanSummary::layers)
      .def_ro("workers", &PlanSummary::workers)
      .def_ro("link_rate", &PlanSummary::link_rate)
      .def_ro("delay", &PlanSummary::delay)
      .def_ro("bytes", &PlanSummary::bytes)
      .def_ro("seconds", &PlanSummary::seconds)
      .def_ro("memory", &PlanSummary::memory)
      .def_ro("seconds_alone", &PlanSummary::seconds_alone)
      .def_ro("slowing", &PlanSummary::slowing)
      .def_ro("seconds_without", &PlanSummary::seconds_without)
      .def_ro("idle", &PlanSummary::idle)
      .def_ro("batch_size", &PlanSummary::batch_size)
      .def_prop_ro("verdict", &PlanSummary::verdict)
      .def_ro("advice", &PlanSummary::advice)
      .def("__str__", &PlanSummary::table)
      .def("__repr__", &PlanSummary::table);
  const nb::class_<Cluster> cluster(module, "Cluster");
  module.def("cluster", [](int workers, std::string_view link, double delay) {
    return Cluster{workers, parse_link_rate(link), delay};
  });
  const nb::class_<plan::WhatIf> what_if(module, "WhatIf");
  module.def(
      "what_if",
      [](std::optional<Cluster> machines, std::optional<double> batch_size, std::string strategy,
         const std::optional<std::string>& compression, std::optional<std::int64_t> local_steps) {
        return plan::WhatIf{machines,
                            {batch_size, std::move(strategy),
                             compression ? std::optional(parse_compression(*compression)) : std::nullopt, local_steps}};
      },
      nb::arg("cluster").none(), nb::arg("batch_size").none(), nb::arg("strategy"), nb::arg("compression").none(),
      nb::arg("local_steps").none());
}

}  // namespace

void bind_layers(nb::module_& module) {
  bind_whole_layers(module);
  bind_split_layers(module);
  bind_plan(module);
  const nb::class_<LayerDescription> layer(module, "Layer");
  module.def(
      "layer",
      [](std::string name, bool is_embedding, std::size_t weight, std::optional<std::size_t> bias, std::int64_t padding,
         bool is_transposed) {
        return LayerDescription{std::move(name), is_embedding, weight, bias, padding, is_transposed};
      },
      nb::arg("name"), nb::arg("is_embedding"), nb::arg("weight"), nb::arg("bias").none(), nb::arg("padding"),
      nb::arg("is_transposed") = false);
  module.def("is_element_wise", &linear::is_element_wise);
  module.def("rows_per_block", &linear::rows_per_block);
  module.def("product_is_finite", [](const Tensor& left, const Tensor& right, std::size_t elements) {
    return linear::product_is_finite({left.data, left.count(), left.dtype}, {right.data, right.count(), right.dtype},
                                     elements);
  });
}

}  // namespace covey::python
