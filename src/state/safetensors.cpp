#include "state/safetensors.h"

#include <array>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/elements.h"
#include "base/files.h"

namespace covey::safetensors {
namespace {

using nlohmann::json;

// In the order of DType.
constexpr std::array<std::string_view, 12> kTypeNames = {"F32", "F64", "F16", "BF16", "I8",  "I16",
                                                         "I32", "I64", "U8",  "U16",  "U32", "U64"};
constexpr std::string_view kBoolean = "BOOL";
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

Entry parse_entry(const std::string& name, const json& fields, std::uint64_t data_begin, std::uint64_t file_bytes) {
  const auto type = fields.at("dtype").get<std::string>();
  const auto* const found = std::ranges::find(kTypeNames, type == kBoolean ? "U8" : type);
  if (found == kTypeNames.end()) fail("tensor ", name, " has type ", type, "; choose from ", join(kTypeNames));
  Entry entry{.tensor = {.name = name,
                         .dtype = static_cast<DType>(found - kTypeNames.begin()),
                         .shape = fields.at("shape").get<std::vector<std::int64_t>>()}};
  const auto range = fields.at("data_offsets").get<std::array<std::uint64_t, 2>>();
  if (range[0] > range[1] || range[1] > file_bytes - data_begin || range[1] - range[0] != entry.tensor.bytes()) {
    fail("tensor ", name, " does not lie within its file");
  }
  entry.file_offset = data_begin + range[0];
  return entry;
}

}  // namespace

FileSummary write(const std::filesystem::path& path, std::span<const Tensor> tensors,
                  const std::function<void(std::size_t, std::span<std::byte>)>& fill) {
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  std::vector<std::size_t> order(tensors.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater<>(), [&](std::size_t index) { return size_of(tensors[index].dtype); });

  json header = {{"__metadata__", {{"format", "pt"}}}};
  std::uint64_t end = 0;
  for (const std::size_t index : order) {
    const Tensor& tensor = tensors[index];
    header[tensor.name] = {
        {"dtype", tensor.is_boolean ? kBoolean : kTypeNames.at(static_cast<std::size_t>(tensor.dtype))},
        {"shape", tensor.shape},
        {"data_offsets", {end, end + tensor.bytes()}}};
    end += tensor.bytes();
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), sizeof end), ' ');

  OutputFile file(path);
  Sha256 hash;
  const auto append = [&](std::string_view bytes) {
    file.write(bytes);
    hash.add(bytes);
  };
  append(Writer().put<std::uint64_t>(text.size()).bytes() + text);
  std::vector<std::byte> bytes;
  for (const std::size_t index : order) {
    bytes.resize(tensors[index].bytes());
    fill(index, bytes);
    append(as_text(bytes));
  }
  file.sync();
  return {sizeof end + text.size() + end, hash.hex()};
}

std::string read_header(std::istream& file, const std::string& source) {
  std::uint64_t length = 0;
  file.read(reinterpret_cast<char*>(&length), sizeof length);
  std::string header(file && length <= kMaxHeaderBytes ? length : 0, '\0');
  if (header.empty() || !file.read(header.data(), std::ssize(header))) fail(source, " is not a safetensors file");
  return header;
}

std::map<std::string, Entry> parse_header(const std::string& header, std::uint64_t file_bytes) {
  const std::uint64_t data_begin = sizeof(std::uint64_t) + header.size();
  if (data_begin > file_bytes) fail("a safetensors header is longer than its file");
  try {
    std::map<std::string, Entry> entries;
    const json parsed = json::parse(header);
    for (const auto& item : parsed.items()) {
      if (item.key() != "__metadata__")
        entries[item.key()] = parse_entry(item.key(), item.value(), data_begin, file_bytes);
    }
    return entries;
  } catch (const json::exception& error) {
    fail("a safetensors header is damaged: ", error.what());
  }
}

}  // namespace covey::safetensors
