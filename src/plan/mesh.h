#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace covey::plan {

/// The workers as a grid with named axes. Neighbouring ranks differ along the last axis.
class Mesh {
 public:
  static constexpr std::size_t kMaxAxes = 4;
  /// Layers are split along this axis unless the layout names another.
  static constexpr std::string_view kModelAxis = "model";
  static constexpr std::string_view kPipelineAxis = "pipeline";

  /// Parses text such as "data:2,model:2". With no text, all workers lie along one axis, named "model".
  Mesh(std::string_view text, int workers);

  [[nodiscard]] int axis_named(std::string_view name) const;
  [[nodiscard]] bool has_axis(std::string_view name) const;
  [[nodiscard]] int axes() const { return static_cast<int>(sizes_.size()); }
  [[nodiscard]] int size(int axis) const { return sizes_.at(axis); }
  [[nodiscard]] int coordinate(int axis, int rank) const { return rank / stride(axis) % size(axis); }
  /// Returns the ranks that differ from `rank` along `axis` alone, including `rank`, in the order of their coordinates.
  [[nodiscard]] std::vector<int> line(int axis, int rank) const;

 private:
  [[nodiscard]] int stride(int axis) const;

  std::vector<std::string> names_;
  std::vector<int> sizes_;
};

}  // namespace covey::plan
