#include "state/safetensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <fstream>

#include "base/text.h"
#include "python/arrays.h"
#include "python/bindings.h"

namespace covey::python {
namespace {

using Path = std::filesystem::path;

std::map<std::string, safetensors::Entry> entries_of(std::ifstream& file, const Path& path) {
  if (!file) fail_errno(cat("cannot open ", path.string()));
  const std::string header = safetensors::read_header(file, path.string());
  try {
    return safetensors::parse_header(header, std::filesystem::file_size(path));
  } catch (const Error& error) {
    fail(path.string(), ": ", error.what());
  }
}

}  // namespace

void bind_safetensors(nb::module_& module) {
  module.def("safetensors_shapes", [](const Path& path) {
    std::ifstream file(path, std::ios::binary);
    std::map<std::string, std::vector<std::int64_t>> shapes;
    for (const auto& [name, entry] : entries_of(file, path)) shapes[name] = entry.tensor.shape;
    return shapes;
  });
  module.def("read_safetensor", [](const Path& path, const std::string& name) {
    std::ifstream file(path, std::ios::binary);
    const auto [tensor, offset] = entries_of(file, path).at(name);
    const Matrix bytes = Matrix::allocate(1, tensor.bytes(), DType::uint8);
    file.seekg(static_cast<std::streamoff>(offset));
    if (!file.read(reinterpret_cast<char*>(bytes.data), std::ssize(bytes.span()))) fail("cannot read ", path.string());
    return std::pair(std::string(tensor.is_boolean ? "bool" : name_of(tensor.dtype)), lend_bytes(bytes));
  });
}

}  // namespace covey::python
