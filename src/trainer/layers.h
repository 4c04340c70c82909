#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace covey::trainer {

class Section;

/// Of one sample.
using Shape = std::vector<std::int64_t>;

struct Layer {
  enum class Kind : std::uint8_t {
    linear,
    conv,
    max_pool,
    avg_pool,
    global_avg_pool,
    batch_norm,
    layer_norm,
    group_norm,
    dropout,
    embedding,
    flatten,
    residual,
    relu,
    leaky_relu,
    gelu,
    silu,
    tanh,
    sigmoid
  };

  Kind kind = Kind::flatten;
  std::string place;       ///< In the job file, for messages.
  std::int64_t width = 0;  ///< Units, channels or groups.
  std::int64_t vocabulary = 0;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  bool bias = true;
  double rate = 0;  ///< Of dropout; the slope of leaky_relu.
  std::vector<Layer> body;
  std::vector<Layer> shortcut;  ///< Empty for the identity.
  Shape input;                  ///< Set by fit_shapes(). Images are channels, height and width.
};

/// Reads the list under `key`.
std::vector<Layer> read_layers(const Section& section, const std::string& key);

/// Passes `input` through the layers and returns the output's shape. A layer that does not fit is refused by name.
Shape fit_shapes(std::vector<Layer>& layers, Shape input);

}  // namespace covey::trainer
