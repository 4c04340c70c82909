// This file runs linear and embedding layers that are not split. It writes their gradients into the arena, since
// copying one that autograd has allocated costs, on a wide layer, as much as the whole update.
#include "layers/linear.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "torch/operators.h"
#include "torch/put_off.h"

namespace covey::torch {

using at::Tensor;

namespace {

namespace autograd = ::torch::autograd;
using Outcome = WholeLayers::Outcome;

struct Entered : ::torch::CustomClassHolder {
  std::shared_ptr<Place> place;
  Matrix input;
};

Entered& entered_in(autograd::AutogradContext& context) {
  return static_cast<Entered&>(*context.saved_data["entered"].toCapsule());
}

bool has_values(const Tensor& weight) { return weight.grad().defined() && !mark_of(weight).place->factored; }

void wrote(const Tensor& weight, ArenaHook& hook, WholeLayers& layers) {
  Place& place = *mark_of(weight).place;
  weight.mutable_grad() = hook.slot;
  place.factored = false;
  if (layers.hurries_other_uses(place.index)) hook.report(false);
}

void write_product(ArenaHook& hook, const Tensor& output, const Tensor& input) {
  const auto rows = static_cast<std::int64_t>(linear::rows_per_block(input.size(1) * input.itemsize()));
  for (std::int64_t first = 0; first < hook.slot.size(0); first += rows) {
    Tensor block = hook.slot.slice(0, first, first + rows);
    at::mm_out(block, output.slice(1, first, first + rows).t(), input);
  }
  const auto view = [&](const Tensor& tensor) {
    return Buffer(tensor.data_ptr(), tensor.numel(), core_dtype("", tensor));
  };
  if (linear::product_is_finite(view(output), view(input), hook.slot.numel())) hook.finite_at = hook.slot._version();
}

struct Linear : autograd::Function<Linear> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const OptionalTensor& bias) {
    const auto entered = c10::make_intrusive<Entered>();
    entered->place = mark_of(weight).place;
    entered->input =
        entered->place->strategy.lock()->whole_layers().enter_linear(entered->place->index, as_matrix(input));
    context->save_for_backward({input, weight});
    context->saved_data["has_bias"] = bias.has_value();
    context->saved_data["entered"] = c10::IValue::make_capsule(entered);
    return bias ? at::addmm(*bias, input, weight.t()) : at::mm(input, weight.t());
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    const Passing passing;
    const auto saved = context->get_saved_variables();
    const Tensor& input = saved[0];
    const Tensor& weight = saved[1];
    const Tensor& output = outputs[0];
    Entered& entered = entered_in(*context);
    autograd::variable_list gradients(3);
    if (ArenaHook* hook = context->needs_input_grad(1) ? hook_to_write_through(weight) : nullptr) {
      WholeLayers& layers = entered.place->strategy.lock()->whole_layers();
      catch_up_with_gradient(weight, *hook);
      if (entered.place->put_off != nullptr) {
        entered.place->put_off->add(weight, *hook, output, input);
      } else if (layers.leave_linear(entered.place->index, entered.input, as_matrix(output),
                                     context->needs_input_grad(0)) == Outcome::factors) {
        show_factors(weight, *hook);
      } else {
        write_gradient(weight, *hook, output, input);
      }
    } else if (context->needs_input_grad(1)) {
      gradients[1] = output.t().mm(input);
    }
    if (!autograd::get_current_graph_task_keep_graph()) entered.input = {};
    if (context->needs_input_grad(0)) gradients[0] = output.mm(weight);
    if (context->saved_data["has_bias"].toBool() && context->needs_input_grad(2)) gradients[2] = output.sum(0);
    return gradients;
  }
};

struct LookUp : autograd::Function<LookUp> {
  static Tensor forward(autograd::AutogradContext* context, const Tensor& input, const Tensor& weight,
                        std::int64_t padding) {
    context->save_for_backward({input});
    context->saved_data["weight"] = weight;
    context->saved_data["padding"] = padding;
    return at::embedding(weight, input);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context, autograd::variable_list outputs) {
    const Passing passing;
    const Tensor input = context->get_saved_variables()[0];
    const Tensor weight = context->saved_data["weight"].toTensor();
    const std::int64_t padding = context->saved_data["padding"].toInt();
    if (ArenaHook* hook = hook_to_write_through(weight)) {
      const Place& place = *mark_of(weight).place;
      WholeLayers& layers = place.strategy.lock()->whole_layers();
      catch_up_with_gradient(weight, *hook);
      const Outcome outcome =
          layers.leave_embedding(place.index, as_matrix(input.to(at::kLong).reshape({-1, 1})),
                                 as_matrix(outputs[0].reshape({-1, weight.size(1)})), padding, has_values(weight));
      if (outcome == Outcome::factors) show_factors(weight, *hook);
      if (outcome == Outcome::written) {
        autograd::impl::bump_version(hook->slot);
        wrote(weight, *hook, layers);
      }
      if (outcome != Outcome::declined) return autograd::variable_list(3);
    }
    return {Tensor(), at::embedding_dense_backward(outputs[0], input, weight.size(0), padding, false), Tensor()};
  }
};

// Returns the linear layer that produced `input`, directly or through element-wise functions.
const Place* source_of(const Tensor& input) {
  autograd::Node* node = input.grad_fn().get();
  while (node != nullptr && linear::is_element_wise(node->name())) {
    const bool has_one_input = std::ranges::count_if(node->next_edges(), &autograd::Edge::is_valid) == 1;
    node = has_one_input ? node->next_edge(0).function.get() : nullptr;
  }
  auto* const layer = dynamic_cast<autograd::CppNode<Linear>*>(node);
  return layer != nullptr ? entered_in(layer->ctx_).place.get() : nullptr;
}

}  // namespace

ArenaHook* hook_to_write_through(const Tensor& weight) {
  const auto accumulator = autograd::impl::try_get_grad_accumulator(weight);
  const auto* wanted = autograd::get_current_graph_task_exec_info();
  if (!accumulator || at::GradMode::is_enabled() || (wanted != nullptr && !wanted->empty()) ||
      !accumulator->pre_hooks().empty() || !autograd::impl::hooks(weight).empty() ||
      mark_of(weight).kind != Mark::Kind::weights) {
    return nullptr;
  }
  for (const auto& hook : accumulator->post_hooks()) {
    auto* found = dynamic_cast<ArenaHook*>(hook.get());
    if (found != nullptr && mark_of(found->slot).place == mark_of(weight).place) return found;
  }
  return nullptr;
}

void catch_up_with_gradient(const Tensor& weight, const ArenaHook& hook) {
  Place& place = *mark_of(weight).place;
  const auto strategy = place.strategy.lock();
  const Tensor& gradient = weight.grad();
  if (!gradient.defined()) {
    if (strategy->gradients().exists(place.index) &&
        (strategy->whole_layers().sends_factors(place.index) || place.lasting))
      strategy->gradients().dropped(place.index);
  } else if (!gradient.is_same(hook.slot)) {
    weight.mutable_grad() = gradient.is_sparse() ? hook.slot.zero_().add_(gradient) : hook.slot.copy_(gradient);
    place.factored = false;
    strategy->gradients().changed(place.index);
  }
}

void show_factors(const Tensor& weight, const ArenaHook& hook) {
  if (weight.grad().defined()) return;
  weight.mutable_grad() = hook.slot;
  mark_of(weight).place->factored = true;
}

void write_gradient(const Tensor& weight, ArenaHook& hook, const Tensor& output, const Tensor& input) {
  has_values(weight) ? void(hook.slot.addmm_(output.t(), input))
                     : write_product(hook, output.contiguous(), input.contiguous());
  wrote(weight, hook, mark_of(weight).place->strategy.lock()->whole_layers());
}

Tensor whole_linear(const Tensor& input, const Tensor& weight, const OptionalTensor& bias) {
  const Passing passing;
  const Place& place = *mark_of(weight).place;
  const auto strategy = place.strategy.lock();
  const Place* source = strategy->whole_layers().watches() ? source_of(input) : nullptr;
  if (source != nullptr && source->strategy.lock() == strategy)
    strategy->whole_layers().note_feeds(source->index, place.index);
  return Linear::apply(input, weight, bias);
}

Tensor whole_embedding(const Tensor& input, const Tensor& weight, std::int64_t padding) {
  const Passing passing;
  return LookUp::apply(input, weight, padding);
}

}  // namespace covey::torch
