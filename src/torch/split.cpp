// Linear and embedding layers that are split over workers. The core runs them, with LibTorch's matrix product.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/text.h"
#include "layers/linear.h"
#include "torch/operators.h"

namespace covey::torch {

using at::Tensor;

namespace {

namespace autograd = ::torch::autograd;

struct Call : ::torch::CustomClassHolder {
  std::shared_ptr<Place> place;
  SplitLayers::Request request;
  SplitLayers::Pass pass;

  [[nodiscard]] SplitLayers& layers() const { return place->lasting->split_layers(); }
};
using Shared = c10::intrusive_ptr<Call>;

Call& call_in(autograd::AutogradContext& context) {
  return static_cast<Call&>(*context.saved_data["call"].toCapsule());
}

Tensor as_tensor(const Matrix& matrix) {
  const std::array shape = {static_cast<std::int64_t>(matrix.rows), static_cast<std::int64_t>(matrix.columns)};
  return at::from_blob(
      matrix.data, shape, [keeper = matrix.keeper](void*) {},
      matrix.dtype == DType::float64 ? at::kDouble : at::kFloat);
}

void multiply(const Matrix& left, const Matrix& right, bool transposed, const Matrix& out) {
  Tensor result = as_tensor(out);
  at::mm_out(result, as_tensor(left), transposed ? as_tensor(right).t() : as_tensor(right));
}

struct Pass : autograd::Function<Pass> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& rows, const Tensor& weight,
                        const OptionalTensor& bias, const Shared& call) {
    context->save_for_backward({weight, bias.value_or(Tensor())});
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    Matrix output;
    std::tie(output, call->pass) = call->layers().forward(call->place->index, as_matrix(rows), call->request, multiply);
    return as_tensor(output);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    const Passing passing;
    if (at::GradMode::is_enabled()) fail("a split layer has no second derivative; use strategy auto");
    Call& call = call_in(*context);
    const auto parameters = context->get_saved_variables();
    std::array<ArenaHook*, 2> hooks{};
    for (std::size_t index = 0; index < (call.pass.added_bias ? 2 : 1); ++index) {
      if (!context->needs_input_grad(index + 1)) continue;
      hooks[index] = hook_to_write_through(parameters[index]);
      if (hooks[index] == nullptr)
        fail("a split layer's gradient can go to its optimizer alone, not to hooks or autograd::grad");
      catch_up_with_gradient(parameters[index], *hooks[index]);
    }
    const Matrix result = call.layers().backward(call.pass, as_matrix(outputs[0]), context->needs_input_grad(0),
                                                 hooks[0] != nullptr, hooks[1] != nullptr, multiply);
    for (std::size_t index = 0; index < hooks.size(); ++index) {
      if (hooks[index] != nullptr) show_factors(parameters[index], *hooks[index]);
    }
    if (!autograd::get_current_graph_task_keep_graph()) call.pass.input = {};
    return {result.keeper ? as_tensor(result) : Tensor(), Tensor(), Tensor(), Tensor()};
  }
};

}  // namespace

// The output of a layer that is split by columns, on its way to one that is split by rows. The tensor that stands in
// for it has the usual shape. Element-wise operators run on the shard, and any other fetches this worker's rows.
struct Hidden {
  Tensor shard;
  Shared call;
  std::int64_t version = 0;
  Tensor whole;
};

namespace {

struct Reveal : autograd::Function<Reveal> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& shard, const Shared& call, bool with_values) {
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    if (with_values) return as_tensor(call->layers().to_own(call->pass, as_matrix(shard)));
    const std::array shape = {static_cast<std::int64_t>(call->pass.own_rows),
                              static_cast<std::int64_t>(call->pass.units)};
    return intercepted(
        at::full({1}, std::nan(""), shard.options()).expand(shape),
        {.kind = Mark::Kind::hidden,
         .hidden = std::make_shared<Hidden>(Hidden{shard, call, shard.is_inference() ? 0 : shard._version()})});
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    const Call& call = call_in(*context);
    return {as_tensor(call.layers().to_shared(call.pass, as_matrix(outputs[0]))), Tensor(), Tensor()};
  }
};

// A custom autograd function reads its inputs' edges without dispatching, so the lazy output needs a real edge.
Tensor hide(const Tensor& shard, const Shared& call) {
  const Passing passing;
  return Reveal::apply(shard, call, false);
}

Hidden* still_hidden(const Tensor& tensor) {
  Hidden* hidden = mark_of(tensor).hidden.get();
  return hidden != nullptr && !hidden->whole.defined() ? hidden : nullptr;
}

}  // namespace

Tensor split_layer(const Tensor& input, const Tensor& weight, const OptionalTensor& bias, bool embedding) {
  const auto call = c10::make_intrusive<Call>();
  call->place = mark_of(weight).place;
  const Hidden* hidden = still_hidden(input);
  const bool takes_shard = hidden != nullptr && &hidden->call->layers() == &call->layers() &&
                           call->layers().accepts(call->place->index, hidden->call->pass);
  const Place* of_bias = bias ? mark_of(*bias).place.get() : nullptr;
  call->request = {.source = takes_shard ? &hidden->call->pass : nullptr,
                   .with_bias = of_bias != nullptr && of_bias->lasting == call->place->lasting &&
                                call->layers().bias_of(call->place->index) == of_bias->index,
                   .trains = at::GradMode::is_enabled() && weight.requires_grad()};
  const Tensor rows = takes_shard ? hidden->shard
                      : embedding ? input.to(at::kLong).reshape({-1, 1})
                                  : made_whole(input);
  Tensor output;
  {
    const Passing passing;
    output = Pass::apply(rows, weight, call->request.with_bias ? bias : std::nullopt, call);
  }
  if (call->pass.output_is_shared) output = hide(output, call);
  if (embedding) {
    std::vector<std::int64_t> shape = input.sizes().vec();
    shape.push_back(output.size(1));
    return output.view(shape);
  }
  return bias && !call->pass.added_bias ? output + *bias : output;
}

Tensor reveal(Hidden& hidden) {
  if (hidden.shard.requires_grad() && !at::GradMode::is_enabled() && hidden.shard._version() != hidden.version) {
    fail("a split layer's output cannot go through an in-place operator and then a custom function");
  }
  const at::AutoGradMode mode(hidden.shard.requires_grad());
  if (!hidden.whole.defined()) hidden.whole = Reveal::apply(hidden.shard, hidden.call, true);
  return hidden.whole;
}

bool run_on_shard(const c10::OperatorHandle& op, std::string_view name, c10::Stack& stack) {
  const auto arguments = std::span(stack).last(op.schema().arguments().size());
  if (arguments.empty() || !arguments[0].isTensor()) return false;
  const Tensor stand_in = arguments[0].toTensor();
  const Hidden* hidden = still_hidden(stand_in);
  if (hidden == nullptr || !linear::is_element_wise(name) ||
      std::ranges::any_of(arguments.subspan(1), &c10::IValue::isTensor) ||
      (hidden->shard.requires_grad() && !at::GradMode::is_enabled())) {
    return false;
  }
  // Without this draw, workers with the same seed would drop the same units of a sample.
  if (name.starts_with("dropout")) at::rand({hidden->call->pass.member});
  arguments[0] = hidden->shard;
  op.callBoxed(stack);
  stack.back() = hide(stack.back().toTensor(), hidden->call);
  return true;
}

}  // namespace covey::torch
