#include "config/model_description.h"

namespace covey {

plan::Model as_matrices(const ModelDescription& description) {
  using Kind = plan::Weight::Kind;
  plan::Model model;
  for (const Tensor& tensor : description.parameters) {
    model.push_back({.name = tensor.name,
                     .dtype = tensor.dtype,
                     .rows = tensor.count(),
                     .is_meta = tensor.data == nullptr && tensor.count() > 0 && !description.fills_meta_parameters});
  }
  std::vector<int> layers_with(model.size());
  for (const LayerDescription& layer : description.layers) {
    const Tensor& tensor = description.parameters.at(layer.weight);
    plan::Weight& weight = model[layer.weight];
    weight.tied = ++layers_with[layer.weight] > 1;
    if (layer.bias) model.at(*layer.bias).tied = ++layers_with[*layer.bias] > 1;
    const bool is_plain =
        !is_half(tensor.dtype) && tensor.strides.empty() && tensor.shape.size() == 2 && tensor.count() > 0;
    // Of several layers with one weight, an embedding stands for it, or else the first.
    if (!is_plain || weight.kind == Kind::embedding || (weight.kind == Kind::linear && !layer.is_embedding)) continue;
    const bool has_own_bias = layer.bias && !model[*layer.bias].tied && model[*layer.bias].dtype == tensor.dtype;
    weight.layer = layer.name;
    weight.kind = layer.is_embedding ? Kind::embedding : Kind::linear;
    weight.rows = tensor.shape[0];
    weight.columns = tensor.shape[1];
    weight.is_transposed = layer.is_transposed;
    weight.bias = has_own_bias && !layer.is_transposed ? layer.bias : std::nullopt;
    weight.padding = layer.padding;
  }
  return model;
}

}  // namespace covey
