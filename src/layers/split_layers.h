#pragma once

#include "layers/round.h"
#include "worker/local_gradients.h"

namespace covey {

/// The passes through layers that are split along a line of the mesh. Every worker must make the same calls.
///
/// Activations come in two forms: *own*, which is this worker's rows with all units; and *shared*, which is the whole
/// line's rows with this worker's units. A layer split by columns turns own into shared, and one split by rows turns
/// shared into own, so between such a pair nothing is sent. Each works on one member's rows at a time, while those of
/// the others travel. Weight gradients wait in the factor buffer as factors.
class SplitLayers {
 public:
  /// The framework's matrix product: out = left * right, or left * right transposed.
  using Multiply = std::function<void(const Matrix& left, const Matrix& right, bool transposed, const Matrix& out)>;

  /// One forward pass through a layer.
  struct Pass {
    std::size_t parameter = 0;
    int axis = 0;
    int member = 0;                    ///< This worker's position in its line of the mesh.
    std::vector<std::size_t> borders;  ///< Where each member's rows begin, followed by the end of the last.
    std::size_t own_rows = 0;
    std::size_t units = 0;  ///< The width of the whole output.
    bool input_is_shared = false;
    bool output_is_shared = false;
    bool added_bias = false;
    Matrix input;  ///< It holds all members' rows, if the backward pass needs them.

    [[nodiscard]] Matrix rows_of(int member, const Matrix& all) const {
      return all.slice(borders[member], borders[member + 1] - borders[member]);
    }
  };
  struct Request {
    const Pass* source = nullptr;  ///< The pass that produced the input, if the input is shared.
    bool with_bias = false;        ///< The layer's own bias is added, if it is split too.
    bool trains = false;           ///< The backward pass may want the weight's gradient.
  };

  SplitLayers(Worker& worker, LocalGradients& gradients);

  [[nodiscard]] bool is_split(std::size_t parameter) const { return worker_.now().holding(parameter).is_split(); }
  /// Whether the parameter is the split weight of an embedding or, without `embedding`, of a linear layer.
  [[nodiscard]] bool runs(std::size_t parameter, bool embedding) const;
  [[nodiscard]] std::optional<std::size_t> bias_of(std::size_t parameter) const {
    return worker_.model.at(parameter).bias;
  }
  /// Whether the layer takes that pass's output in its shared form.
  [[nodiscard]] bool accepts(std::size_t parameter, const Pass& source) const;

  /// An embedding's input is one column of int64.
  std::pair<Matrix, Pass> forward(std::size_t parameter, const Matrix& input, const Request& request,
                                  const Multiply& multiply);
  /// Returns the input's gradient if it is wanted.
  Matrix backward(const Pass& pass, const Matrix& output_gradient, bool wants_input, bool wants_weight, bool wants_bias,
                  const Multiply& multiply);
  /// These convert a pass's shared output, and its gradient back, when something other than the paired layer uses it.
  Matrix to_own(const Pass& pass, const Matrix& shared) { return to_own(pass, shared, pass.units, false); }
  Matrix to_shared(Pass pass, const Matrix& own) { return to_shared(pass, own, true); }

  /// Fills the parameter's place in the arena from all its shards. One worker may call it alone.
  void gather(std::size_t parameter);

 private:
  using Body = std::function<void(int member, const Matrix& rows)>;

  Round open(const Pass& pass, bool backward);
  void take_answers(Round& round, Pass& pass, bool backward);
  Matrix spread(Pass& pass, const Matrix& own, bool backward, bool keep, const Body& on_arrival);
  Matrix collect(Pass& pass, std::size_t columns, bool backward, const Body& compute);
  Matrix to_own(Pass pass, const Matrix& shared, std::size_t units, bool backward);
  Matrix to_shared(Pass& pass, const Matrix& own, bool backward);

  Matrix forward_by_columns(Pass& pass, const Matrix& input, const Request& request, const Multiply& multiply);
  Matrix forward_by_rows(Pass& pass, const Matrix& input, const Request& request, const Multiply& multiply);
  Matrix look_up(Pass& pass, const Matrix& numbers);

  Matrix reserve(const Pass& pass, std::size_t rows, std::size_t columns, DType dtype);
  Matrix copy_to_factors(const Pass& pass, const Matrix& matrix);
  void record(const Pass& pass, std::size_t parameter, const std::function<kernels::Factors(int member)>& factors_of);
  void record_bias(const Pass& pass, const Matrix& output_gradient);
  void record_embedding(const Pass& pass, const Matrix& output_gradient);

  Worker& worker_;
  LocalGradients& gradients_;
  std::vector<Group> lines_;  // By axis.
  std::uint64_t passes_ = 0;
};

}  // namespace covey
