#pragma once

#include <filesystem>
#include <functional>
#include <iosfwd>
#include <map>

#include "state/tensor.h"

/// The safetensors format: eight bytes of length, a JSON header of that length, and the tensors' bytes.
namespace covey::safetensors {

struct FileSummary {
  std::uint64_t bytes = 0;
  std::string sha256;
};

/// `fill(index, bytes)` supplies each tensor in turn, row-major, so that only one is in memory at a time.
FileSummary write(const std::filesystem::path& path, std::span<const Tensor> tensors,
                  const std::function<void(std::size_t, std::span<std::byte>)>& fill);

struct Entry {
  Tensor tensor;  ///< Without data.
  std::uint64_t file_offset = 0;
};

/// `source` names the file in errors.
std::string read_header(std::istream& file, const std::string& source);
/// Refuses entries that do not lie within a file of `file_bytes`.
std::map<std::string, Entry> parse_header(const std::string& header, std::uint64_t file_bytes);

}  // namespace covey::safetensors
