#pragma once

#include <array>
#include <optional>

#include "plan/holding.h"
#include "plan/mesh.h"

/// A plan says who sends what for each layer. This folder holds only pure functions of a model and of measurements.
namespace covey::plan {

/// What the job's compression makes of a parameter whose choice is `gradient`.
struct Compressed {
  double bytes = 0;    ///< The size of the compressed gradient.
  double seconds = 0;  ///< The time that each worker spends on compressing it.
  double copies = 0;   ///< How many extra copies of the parameter each worker keeps.
  /// If this is not 0, the compressed gradients are all-reduced, and every worker updates the whole parameter as a
  /// matrix of so many rows. Otherwise owners update their slices.
  std::size_t mirrored_rows = 0;
  std::string_view label = "gradient";  ///< What a plan shows as the choice.
};

/// A parameter seen as a matrix. A linear layer's weight has a row for each output; other parameters than layers'
/// weights are one column.
struct Weight {
  enum class Kind : std::uint8_t { other, linear, embedding };

  std::string name;
  std::string layer;  ///< The layer's name, if this is a layer's weight.
  Kind kind = Kind::other;
  DType dtype = DType::float32;
  std::size_t rows = 0;
  std::size_t columns = 1;
  std::optional<std::size_t> bias;  ///< The index of the layer's bias among the parameters.
  std::int64_t padding = -1;        ///< The row of an embedding that gets no gradient.
  bool tied = false;                ///< Several layers share it.
  bool is_meta = false;             ///< It has no values yet.
  std::optional<Compressed> compressed;
  bool is_transposed = false;  ///< Its layer has a row for each input, and cannot be split.

  [[nodiscard]] double count() const { return static_cast<double>(rows * columns); }
  [[nodiscard]] double bytes() const { return count() * static_cast<double>(size_of(dtype)); }
  [[nodiscard]] const std::string& label() const { return layer.empty() ? name : layer; }
};
using Model = std::vector<Weight>;

enum class Choice : std::uint8_t {
  gradient,        ///< The gradient goes to the owners of its slices, which send the new weights back.
  mirrored,        ///< The gradient goes to every worker, and each updates the whole.
  factors,         ///< The gradient's factors go to every worker, and each updates the whole.
  sliced_factors,  ///< The factors go to every worker, and each updates its slices and sends the new weights back.
  columns,         ///< The layer is split by its outputs.
  rows,            ///< The layer is split by its inputs, or an embedding by its rows.
  stage            ///< The parameter stays with one stage of a pipeline.
};
/// The choices that a layout may name.
inline constexpr std::array<std::string_view, 6> kChoiceNames = {"gradient",       "mirrored", "factors",
                                                                 "sliced-factors", "columns",  "rows"};

constexpr bool sends_factors(Choice choice) { return choice == Choice::factors || choice == Choice::sliced_factors; }
constexpr bool splits(Choice choice) { return choice == Choice::columns || choice == Choice::rows; }
/// A split layer keeps its gradient as factors too.
constexpr bool has_factors(Choice choice) { return sends_factors(choice) || splits(choice); }

struct Placement {
  Choice choice = Choice::gradient;
  std::uint8_t axis = 0;    ///< The axis of the mesh along which the layer is split.
  std::uint8_t paired = 0;  ///< Its output stays split, since the next layer is split by rows.
  std::uint8_t stage = 0;
  std::uint8_t keeps_factors = 0;  ///< Its stage updates it from the factors, and never writes its gradient.

  bool operator==(const Placement&) const = default;
};

struct Plan {
  Mesh mesh;
  std::vector<double> shares;         ///< Each rank's share of the slices, and of each split layer's units.
  std::vector<Placement> placements;  ///< Each parameter has one. A split by columns includes the bias.
  /// The ranks of each pipeline, by stage, if the parameters are staged. A plan stages all parameters or none.
  std::vector<std::vector<int>> pipelines;
  double spare_bytes = 0;  ///< What a pipeline's step may send besides, and hardly be slower.

  [[nodiscard]] bool is_staged() const { return !pipelines.empty(); }
  void place(const Model& model, std::size_t parameter, Placement placement);
  [[nodiscard]] bool splits_any() const;
  /// A worker that is alone compresses nothing.
  [[nodiscard]] bool compresses(const Model& model, std::size_t parameter) const;
  /// Returns the first of `units` that belongs to a coordinate of an axis, and how many belong to it.
  [[nodiscard]] std::pair<std::size_t, std::size_t> units_of(int axis, int coordinate, std::size_t units) const;
  [[nodiscard]] std::vector<Holding> holdings(const Model& model, int rank) const;
};

/// Returns the index of the pipeline that has `rank`. A rank that sits idle belongs to the first.
std::size_t pipeline_of(std::span<const std::vector<int>> pipelines, int rank);

/// Returns shares in proportion to `speeds`, reduced for workers whose `memory` would not hold their part of `bytes`.
std::vector<double> shares_within(std::span<const double> speeds, std::span<const double> memory, double bytes);

}  // namespace covey::plan
