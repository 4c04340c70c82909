#include "trainer/layers.h"

#include <array>
#include <numeric>

#include "trainer/section.h"

namespace covey::trainer {
namespace {

using Kind = Layer::Kind;

constexpr std::array kKindNames = {"linear",     "conv",       "max_pool",   "avg_pool",   "global_avg_pool",
                                   "batch_norm", "layer_norm", "group_norm", "dropout",    "embedding",
                                   "flatten",    "residual",   "relu",       "leaky_relu", "gelu",
                                   "silu",       "tanh",       "sigmoid"};
constexpr int kMaxDepth = 16;
constexpr std::int64_t kMaxWidth = 1 << 24;  // Token numbers travel as float32, which is exact up to here.
constexpr std::int64_t kMaxKernel = 1024;
constexpr double kMaxElements = 1LL << 32;

std::vector<Layer> read_list(const Section& section, const std::string& key, const std::string& path, int depth);

std::int64_t required_size(const Section& section, std::string_view key, std::int64_t limit = kMaxWidth) {
  section.require(key);
  return section.integer(key, 0, 1, limit);
}

void read_window(const Section& section, Layer& layer) {
  const bool pools = layer.kind != Kind::conv;
  layer.kernel = pools ? section.integer("kernel", 2, 1, kMaxKernel) : required_size(section, "kernel", kMaxKernel);
  layer.stride = section.integer("stride", pools ? layer.kernel : 1, 1, kMaxKernel);
  layer.padding = section.integer("padding", 0, 0, pools ? layer.kernel / 2 : kMaxKernel);
}

Layer read_layer(const Section& section, const std::string& path, int depth) {
  Layer layer;
  const toml::node& node = section.node();
  if (!node.is_string()) section.require("type");
  const std::string type = node.is_string() ? node.as_string()->get() : section.text("type");
  try {
    layer.kind = parse_choice<Kind>("layer", type, kKindNames);
  } catch (const Error& error) {
    section.refuse("", error.what());
  }
  layer.place = cat(section.place(""), " (", lower(type), ")");
  switch (layer.kind) {
    case Kind::linear:
      section.allow({"type", "units", "bias"});
      layer.width = required_size(section, "units");
      break;
    case Kind::conv:
      section.allow({"type", "channels", "kernel", "stride", "padding", "bias"});
      layer.width = required_size(section, "channels");
      read_window(section, layer);
      break;
    case Kind::max_pool:
    case Kind::avg_pool:
      section.allow({"type", "kernel", "stride", "padding"});
      read_window(section, layer);
      break;
    case Kind::group_norm:
      section.allow({"type", "groups"});
      layer.width = required_size(section, "groups");
      break;
    case Kind::dropout:
      section.allow({"type", "rate"});
      layer.rate = section.number("rate", 0.5, 0, 1);
      break;
    case Kind::leaky_relu:
      section.allow({"type", "slope"});
      layer.rate = section.number("slope", 0.01, 0, 1);
      break;
    case Kind::embedding:
      section.allow({"type", "vocabulary", "units"});
      layer.vocabulary = required_size(section, "vocabulary");
      layer.width = required_size(section, "units");
      break;
    case Kind::residual:
      section.allow({"type", "layers", "shortcut"});
      if (depth == kMaxDepth) section.refuse("", "residual blocks may nest ", kMaxDepth, " deep");
      layer.body = read_list(section, "layers", path + ".layers", depth + 1);
      if (section.find("shortcut") != nullptr)
        layer.shortcut = read_list(section, "shortcut", path + ".shortcut", depth + 1);
      break;
    default: section.allow({"type"});
  }
  layer.bias = section.flag("bias", true);
  return layer;
}

std::vector<Layer> read_list(const Section& section, const std::string& key, const std::string& path, int depth) {
  section.require(key);
  const toml::array* items = section.find(key)->as_array();
  if (items == nullptr || items->empty()) section.refuse(key, "it must be a list of one or more layers");
  std::vector<Layer> layers;
  for (const toml::node& item : *items) {
    const std::string own = cat(path, ".", layers.size());
    layers.push_back(read_layer(section.nested(item, own), own, depth));
  }
  return layers;
}

double elements(const Shape& shape) { return std::accumulate(shape.begin(), shape.end(), 1.0, std::multiplies<>()); }

class Fitter {
 public:
  Shape fit(std::vector<Layer>& layers, Shape shape) {
    for (Layer& layer : layers) {
      layer.input = shape;
      shape = fit(layer);
      first_ = false;
      if (elements(shape) > kMaxElements || weights_ > kMaxElements) {
        refuse(layer, "the model or a sample would have more than 2^32 numbers");
      }
    }
    return shape;
  }

 private:
  template <class... Parts>
  [[noreturn]] static void refuse(const Layer& layer, const Parts&... parts) {
    fail(layer.place, ": its input has shape [", join(layer.input), "], but ", parts...);
  }

  static Shape slide_window(Layer& layer) {
    if (layer.input.size() == 2) layer.input.insert(layer.input.begin(), 1);
    if (layer.input.size() != 3) refuse(layer, "it needs an image: [channels, height, width]; see data.shape");
    Shape output = layer.input;
    if (layer.kind == Kind::conv) output[0] = layer.width;
    for (std::int64_t& extent : std::span(output).last(2)) {
      if (extent + 2 * layer.padding < layer.kernel) refuse(layer, "its kernel of ", layer.kernel, " is larger");
      extent = (extent + 2 * layer.padding - layer.kernel) / layer.stride + 1;
    }
    return output;
  }

  Shape fit(Layer& layer) {
    const Shape& input = layer.input;
    switch (layer.kind) {
      case Kind::linear:
        if (input.size() != 1) refuse(layer, "it needs a flat input; put \"flatten\" before it");
        weights_ += elements({input[0], layer.width});
        return {layer.width};
      case Kind::conv: {
        Shape output = slide_window(layer);
        weights_ += elements({input[0], layer.width, layer.kernel, layer.kernel});
        return output;
      }
      case Kind::max_pool:
      case Kind::avg_pool: return slide_window(layer);
      case Kind::global_avg_pool:
        if (input.size() != 2 && input.size() != 3) refuse(layer, "it needs an image or a row of embeddings");
        return {input.size() == 3 ? input[0] : input[1]};
      case Kind::batch_norm:
        if (input.size() == 2) layer.input.insert(layer.input.begin(), 1);
        if (input.size() > 3) refuse(layer, "it needs a flat input or an image");
        return input;
      case Kind::group_norm:
        if (input[0] % layer.width != 0)
          refuse(layer, input[0], " channels do not divide into ", layer.width, " groups");
        return input;
      case Kind::embedding:
        if (!first_ || input.size() != 1) refuse(layer, "it must be the first layer, and get a row of token numbers");
        weights_ += elements({layer.vocabulary, layer.width});
        return {input[0], layer.width};
      case Kind::flatten: return {static_cast<std::int64_t>(elements(input))};
      case Kind::residual: {
        first_ = false;
        Shape body = fit(layer.body, input);
        const Shape shortcut = fit(layer.shortcut, input);
        if (body != shortcut) {
          refuse(layer, "its layers give [", join(body), "] and its shortcut [", join(shortcut),
                 "]; they must be equal");
        }
        return body;
      }
      default: return input;
    }
  }

  double weights_ = 0;
  bool first_ = true;
};

}  // namespace

std::vector<Layer> read_layers(const Section& section, const std::string& key) {
  return read_list(section, key, "model." + key, 0);
}

Shape fit_shapes(std::vector<Layer>& layers, Shape input) { return Fitter().fit(layers, std::move(input)); }

}  // namespace covey::trainer
