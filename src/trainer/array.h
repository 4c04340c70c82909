#pragma once

#include <filesystem>
#include <optional>
#include <span>

#include "covey/buffer.h"
#include "trainer/layers.h"

namespace covey::trainer {

/// Samples in the type that their file has, so that images take one byte a pixel.
struct Array {
  DType dtype = DType::float32;
  std::int64_t samples = 0;
  Shape shape;
  std::string bytes;

  /// Numbers in one sample.
  [[nodiscard]] std::size_t width() const;
  void read(std::int64_t sample, float* to) const;
  [[nodiscard]] double at(std::size_t element) const;
};

/// A file's content, unpacked if it is gzipped.
std::string read_data_file(const std::filesystem::path& path);

/// Takes `content` over if it is NPY or IDX; otherwise returns nothing and leaves it alone.
std::optional<Array> parse_array(std::string& content, const std::string& file);

}  // namespace covey::trainer
