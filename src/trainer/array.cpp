#include "trainer/array.h"

#include <zlib.h>

#include <bit>
#include <map>
#include <memory>
#include <numeric>

#include "base/bytes.h"
#include "base/elements.h"
#include "kernels/reduce.h"
#include "state/tensor.h"

namespace covey::trainer {
namespace {

constexpr std::size_t kMaxFileBytes = 65536 * kMiB;
constexpr std::string_view kNpyMagic = "\x93NUMPY";

struct Header {
  DType dtype = DType::uint8;
  Shape dimensions;
  bool big_endian = false;
  bool column_major = false;
  std::size_t bytes = 0;
};

Header read_idx_header(std::string_view content) {
  static const std::map<int, DType> types = {{0x08, DType::uint8}, {0x09, DType::int8},    {0x0B, DType::int16},
                                             {0x0C, DType::int32}, {0x0D, DType::float32}, {0x0E, DType::float64}};
  Reader reader(content.substr(2));
  const int code = reader.get<std::uint8_t>();
  if (!types.contains(code)) fail("its type code is ", code, ", which IDX does not have");
  Header header{.dtype = types.at(code), .dimensions = Shape(reader.get<std::uint8_t>()), .big_endian = true};
  for (std::int64_t& extent : header.dimensions) extent = __builtin_bswap32(reader.get<std::uint32_t>());
  header.bytes = content.size() - reader.rest().size();
  return header;
}

// Returns what stands between `open` and `close` after `key`, in the text of a Python dictionary.
std::string_view value_of(std::string_view text, std::string_view key, char open, char close) {
  const auto at = text.find(cat("'", key, "':"));
  const auto first = at == std::string_view::npos ? at : text.find(open, at + key.size() + 3);
  const auto last = first == std::string_view::npos ? first : text.find(close, first + 1);
  if (last == std::string_view::npos) fail("its header has no ", key);
  return text.substr(first + 1, last - first - 1);
}

Header read_npy_header(std::string_view content) {
  static const std::map<std::string_view, DType> types = {
      {"f2", DType::float16}, {"f4", DType::float32}, {"f8", DType::float64}, {"b1", DType::uint8},
      {"i1", DType::int8},    {"i2", DType::int16},   {"i4", DType::int32},   {"i8", DType::int64},
      {"u1", DType::uint8},   {"u2", DType::uint16},  {"u4", DType::uint32},  {"u8", DType::uint64}};
  Reader reader(content.substr(kNpyMagic.size()));
  const bool first_version = reader.get_raw(2)[0] == 1;
  const auto text = reader.get_raw(first_version ? reader.get<std::uint16_t>() : reader.get<std::uint32_t>());
  const auto type = value_of(text, "descr", '\'', '\'');
  if (type.empty() || !types.contains(type.substr(1))) fail("its type is '", type, "'; save an array of plain numbers");
  Header header{.dtype = types.at(type.substr(1)),
                .big_endian = type[0] == '>',
                .column_major = text.find("'fortran_order': True") != std::string_view::npos,
                .bytes = content.size() - reader.rest().size()};
  for (const std::string& extent : split(value_of(text, "shape", '(', ')'), ',')) {
    if (!trim(extent).empty()) header.dimensions.push_back(parse_number<std::int64_t>(extent).value_or(0));
  }
  return header;
}

std::string to_row_major(std::string bytes, const Header& header) {
  Tensor tensor{.dtype = header.dtype, .shape = header.dimensions, .data = reinterpret_cast<std::byte*>(bytes.data())};
  std::exclusive_scan(tensor.shape.begin(), tensor.shape.end(), std::back_inserter(tensor.strides), std::int64_t{1},
                      std::multiplies<>());
  std::string ordered(bytes.size(), '\0');
  copy_to_row_major(tensor, reinterpret_cast<std::byte*>(ordered.data()));
  return ordered;
}

Array take_elements(std::string content, const Header& header) {
  const Shape& dimensions = header.dimensions;
  if (dimensions.empty() || std::ranges::min(dimensions) < 1)
    fail("its shape is [", join(dimensions), "], which holds no samples");
  const auto width = static_cast<std::ptrdiff_t>(size_of(header.dtype));
  content.erase(0, header.bytes);
  const double due =
      std::accumulate(dimensions.begin(), dimensions.end(), static_cast<double>(width), std::multiplies<>());
  if (due != static_cast<double>(content.size())) {
    fail("its header promises [", join(dimensions), "] of ", name_of(header.dtype), ", but ", content.size(),
         " bytes follow");
  }
  for (auto at = content.begin(); header.big_endian && width > 1 && at != content.end(); at += width)
    std::reverse(at, at + width);
  return {.dtype = header.dtype,
          .samples = dimensions[0],
          .shape = dimensions.size() == 1 ? Shape{1} : Shape(dimensions.begin() + 1, dimensions.end()),
          .bytes = header.column_major ? to_row_major(std::move(content), header) : std::move(content)};
}

}  // namespace

std::size_t Array::width() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies<>());
}

void Array::read(std::int64_t sample, float* to) const {
  const std::size_t count = width();
  const char* from = bytes.data() + sample * count * size_of(dtype);
  if (is_half(dtype)) return kernels::widen(dtype, from, to, count);
  visit_native(dtype, [&]<class T>(T) {
    const auto* first = reinterpret_cast<const T*>(from);
    std::transform(first, first + count, to, [](T value) { return static_cast<float>(value); });
  });
}

double Array::at(std::size_t element) const {
  const char* from = bytes.data() + element * size_of(dtype);
  if (!is_half(dtype))
    return visit_native(dtype, [&]<class T>(T) { return static_cast<double>(*reinterpret_cast<const T*>(from)); });
  float value = 0;
  kernels::widen(dtype, from, &value, 1);
  return value;
}

std::string read_data_file(const std::filesystem::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), &gzclose);
  if (!file) fail_errno("cannot open " + path.string());
  std::string content;
  std::string block(kMiB, '\0');
  for (int count = 1; count > 0;) {
    count = gzread(file.get(), block.data(), kMiB);
    int status = Z_OK;
    if (const char* problem = gzerror(file.get(), &status); status != Z_OK) fail("cannot read ", problem);
    content.append(block.data(), count);
    if (content.size() > kMaxFileBytes) fail(path.string(), " holds more than the limit of 64 GiB");
  }
  return content;
}

std::optional<Array> parse_array(std::string& content, const std::string& file) {
  const bool npy = content.starts_with(kNpyMagic);
  if (!npy && !content.starts_with(std::string_view("\0\0", 2))) return std::nullopt;
  try {
    const Header header = npy ? read_npy_header(content) : read_idx_header(content);
    return take_elements(std::move(content), header);
  } catch (const Error& error) {
    fail(file, " is not a valid ", npy ? "NPY" : "IDX", " file: ", error.what());
  }
}

}  // namespace covey::trainer
