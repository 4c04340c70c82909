#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/mm.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "base/text.h"
#include "torch/operators.h"

namespace covey::torch {

using at::Tensor;

namespace {

using Kind = Mark::Kind;

struct Marked final : c10::BackendMeta {
  explicit Marked(Mark given) : mark(std::move(given)) {}
  Mark mark;
};

void set_mark(const Tensor& tensor, Mark mark) {
  tensor.unsafeGetTensorImpl()->set_backend_meta(c10::make_intrusive<Marked>(std::move(mark)));
}

void before_gradient_is_used(const Tensor& gradient, Place& place, bool clears) {
  const auto strategy = place.strategy.lock();
  if (!strategy) return;
  // Autograd is about to add to it; but under create_graph, it makes a new sum.
  if (::torch::autograd::get_current_graph_task_id() >= 0 && !at::GradMode::is_enabled()) {
    const Passing passing;
    if (place.factored) gradient.zero_();
  } else if (!clears) {
    strategy->whole_layers().fold(place.index);
  } else if (strategy->gradients().has_factors(place.index)) {
    strategy->gradients().changed(place.index);
  }
  place.factored = false;
}

// Returns whether it has replaced the tensor.
bool prepare(Tensor& tensor, std::string_view name) {
  const Mark& mark = mark_of(tensor);
  const bool replaces_data = name == "_has_compatible_shallow_copy_type";  // The dispatcher sees no more of set_data().
  if (mark.kind == Kind::meta && !replaces_data)
    fail("a layer from unmade_linear() or unmade_embedding() has no values until distribute()");
  // A detached tensor keeps its mark.
  if (mark.kind == Kind::gradient && name != "detach") before_gradient_is_used(tensor, *mark.place, name == "zero_");
  if (mark.place && mark.place->lasting && mark.kind != Kind::gradient && !mark.place->is_in_pass) {
    mark.place->lasting->split_layers().gather(mark.place->index);
    mark.place->lasting->parts().pipeline->lend(mark.place->index);
  }
  if (mark.kind != Kind::hidden) return false;
  tensor = reveal(*mark.hidden);
  return true;
}

bool prepare(c10::IValue& value, std::string_view name) {
  if (value.isTensor()) return prepare(value.toTensor(), name);
  if (!value.isTensorList()) return false;
  std::vector<Tensor> tensors = value.toTensorVector();
  const bool replaced = std::ranges::count_if(tensors, [&](Tensor& tensor) { return prepare(tensor, name); }) > 0;
  if (replaced) value = tensors;
  return replaced;
}

void any_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const std::string& full_name = op.schema().name();
  const std::string_view name = std::string_view(full_name).substr(full_name.rfind(':') + 1);
  if (run_on_shard(op, name, *stack)) return;
  bool replaced = false;
  // These two come down to operators that are seen here in turn.
  if (name != "matmul" && name != "linear") {
    for (c10::IValue& value : std::span(*stack).last(op.schema().arguments().size())) replaced |= prepare(value, name);
  }
  replaced ? op.callBoxed(stack)
           : op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

// Returns the parameter's place, if `weight` is the parameter itself and not an alias.
Place* place_of(const Tensor& weight) {
  const Mark& mark = mark_of(weight);
  return mark.kind == Kind::weights && mark.place->parameter == weight.unsafeGetTensorImpl() ? mark.place.get()
                                                                                             : nullptr;
}

bool runs_split(const Tensor& weight, bool embedding) {
  const Place* place = place_of(weight);
  return place != nullptr && place->lasting && place->lasting->split_layers().runs(place->index, embedding);
}

bool trains_whole(const Tensor& input, const Tensor& weight) {
  const Place* place = place_of(weight);
  const auto strategy = place != nullptr ? place->strategy.lock() : nullptr;
  if (!strategy || !at::GradMode::is_enabled() || !weight.requires_grad()) return false;
  if (!at::autocast::is_autocast_enabled(at::kCPU)) return input.layout() == at::kStrided;
  strategy->parts().notices->learn(&Facts::autocast);
  return false;
}

Tensor transpose(const Tensor& given) {
  const bool is_weight = place_of(given) != nullptr && given.dim() == 2;
  const Tensor matrix = is_weight ? given : made_whole(given);
  const Passing passing;
  Tensor transposed = matrix.t();
  if (is_weight) set_mark(transposed, {Kind::transposed_weights, mark_of(given).place, given});
  return transposed;
}

// Returns nothing if the product is not that of a linear layer.
OptionalTensor linear_layer(const Tensor& input, const Tensor& matrix, const OptionalTensor& bias) {
  const Tensor& weight = mark_of(matrix).parameter;
  // A detached copy of the transposed weights has their mark too.
  if (!weight.defined() || (at::GradMode::is_enabled() && weight.requires_grad() && !matrix.grad_fn()))
    return std::nullopt;
  if (runs_split(weight, false)) return split_layer(input, weight, bias, false);
  if (!trains_whole(input, weight)) return std::nullopt;
  return whole_linear(made_whole(input), made_whole(weight), bias ? OptionalTensor(made_whole(*bias)) : bias);
}

Tensor add_product(const Tensor& bias, const Tensor& input, const Tensor& matrix, const at::Scalar& beta,
                   const at::Scalar& alpha) {
  const bool plain =
      beta.equal(1) && alpha.equal(1) && bias.dim() == 1 && matrix.dim() == 2 && bias.size(0) == matrix.size(1);
  if (const auto output = plain ? linear_layer(input, matrix, bias) : std::nullopt) return *output;
  const std::array whole = {made_whole(bias), made_whole(input), made_whole(matrix)};
  const Passing passing;
  return at::addmm(whole[0], whole[1], whole[2], beta, alpha);
}

Tensor product(const Tensor& input, const Tensor& matrix) {
  if (const auto output = linear_layer(input, matrix, std::nullopt)) return *output;
  const std::array whole = {made_whole(input), made_whole(matrix)};
  const Passing passing;
  return at::mm(whole[0], whole[1]);
}

Tensor look_up(const Tensor& weight, const Tensor& input, c10::SymInt padding, bool scales, bool sparse) {
  if (!scales && runs_split(weight, true)) return split_layer(input, weight, std::nullopt, true);
  const Tensor whole = made_whole(weight);
  if (!scales && trains_whole(input, weight)) return whole_embedding(input, weight, padding.expect_int());
  const Passing passing;
  return at::embedding_symint(whole, input, std::move(padding), scales, sparse);
}

struct Registration {
  Registration() {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(kKey)) {
      fail("another library has taken LibTorch's dispatch key ", c10::toString(kKey),
           ", through which Covey sees the layers' passes; the two cannot be used in one program");
    }
    everything.fallback(::torch::CppFunction::makeFromBoxedFunction<&any_operator>());
    operators.impl("t", TORCH_FN(transpose))
        .impl("addmm", TORCH_FN(add_product))
        .impl("mm", TORCH_FN(product))
        .impl("embedding", TORCH_FN(look_up))
        .impl("batch_norm", TORCH_FN(normalise_batch));
  }

  ::torch::Library everything{::torch::Library::IMPL, "_", kKey, __FILE__, __LINE__};
  ::torch::Library operators{::torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__};
};

}  // namespace

Tensor intercepted(const Tensor& tensor, Mark mark) {
  static const Registration registration;
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(c10::Storage(tensor.storage()), tensor.key_set().add(kKey), tensor.dtype());
  impl->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  Tensor result(std::move(impl));
  set_mark(result, std::move(mark));
  return result;
}

const Mark& mark_of(const Tensor& tensor) {
  static const Mark none;
  const auto* marked = dynamic_cast<const Marked*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return marked != nullptr ? marked->mark : none;
}

Tensor made_whole(const Tensor& tensor) {
  Tensor whole = tensor;
  prepare(whole, "");
  return whole;
}

DType core_dtype(const std::string& name, const at::Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case at::kFloat: return DType::float32;
    case at::kDouble: return DType::float64;
    case at::kHalf: return DType::float16;
    case at::kBFloat16: return DType::bfloat16;
    case at::kChar: return DType::int8;
    case at::kShort: return DType::int16;
    case at::kInt: return DType::int32;
    case at::kLong: return DType::int64;
    case at::kByte:
    case at::kBool: return DType::uint8;
    default: fail(name, " has type ", tensor.scalar_type(), ", which Covey does not support");
  }
}

Matrix as_matrix(const Tensor& tensor) {
  const auto kept = std::make_shared<Tensor>(tensor.contiguous());
  return {static_cast<std::byte*>(kept->data_ptr()), static_cast<std::size_t>(tensor.size(0)),
          static_cast<std::size_t>(tensor.size(1)), core_dtype("a layer's input", tensor), kept};
}

}  // namespace covey::torch
