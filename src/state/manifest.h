#pragma once

#include <map>
#include <optional>
#include <string>

#include "covey/sampler.h"
#include "state/safetensors.h"

namespace covey {

struct DataPosition {
  std::int64_t samples = 0;  ///< In the data set; a position means nothing in another one.
  std::uint64_t seed = 0;
  Position position;
};

/// A checkpoint's table of contents, and all its state that is not a tensor.
struct Manifest {
  /// Version 2 adds `base`. A checkpoint without one is written as version 1, which older releases can read.
  static constexpr int kVersion = 2;

  std::int64_t step = 0;
  std::map<std::string, std::int64_t> updates;  ///< By parameter.
  std::optional<DataPosition> data;
  std::string extra = "{}";  ///< JSON of the caller's own.
  std::map<std::string, safetensors::FileSummary> files;
  std::map<std::string, std::string> base;  ///< The SHA-256 of each frozen tensor that the files leave out.

  [[nodiscard]] std::string to_json() const;
  /// `source` names the text in errors.
  static Manifest from_json(const std::string& text, const std::string& source);
};

}  // namespace covey
