#include "store/ignite_wire.h"

#include <array>
#include <cmath>

#include "base/digest.h"
#include "base/elements.h"

namespace covey::store::ignite {
namespace {

enum Code : std::uint8_t {
  kByte = 1,
  kBool = 8,
  kString = 9,
  kUuid = 10,
  kDate = 11,
  kByteArray = 12,
  kBoolArray = 19,
  kStringArray = 20,
  kUuidArray = 21,
  kDateArray = 22,
  kObjectArray = 23,
  kCollection = 24,
  kMap = 25,
  kWrapped = 27,
  kEnum = 28,
  kEnumArray = 29,
  kDecimal = 30,
  kDecimalArray = 31,
  kTimestamp = 33,
  kTimestampArray = 34,
  kTime = 36,
  kTimeArray = 37,
  kBinaryEnum = 38,
  kNull = 101,
  kObject = 103
};

// In the order of their codes, for single values and for arrays: byte, short, int, long, float, double, char, bool.
constexpr std::array kNumbers = {DType::uint8,   DType::int16,   DType::int32, DType::int64,
                                 DType::float32, DType::float64, DType::int16, DType::uint8};
constexpr int kMaxDepth = 16;

class Parser {
 public:
  Parser(Fields& into, const FindType& find_type) : into_(into), find_type_(find_type) {}

  void value(Reader& reader, const std::string& name, int depth) {
    constexpr std::size_t kMaxNameBytes = 1024;
    if (depth > kMaxDepth) fail("a value in Ignite nests more than ", kMaxDepth, " deep");
    if (name.size() > kMaxNameBytes) fail("a field in Ignite has a name of more than ", kMaxNameBytes, " bytes");
    const std::string_view whole = reader.rest();
    const auto code = reader.get<std::uint8_t>();
    if (code >= kByte && code <= kBool) return number(reader, name, kNumbers.at(code - kByte));
    if (code >= kByteArray && code <= kBoolArray) {
      const DType dtype = kNumbers.at(code - kByteArray);
      return add({name, dtype, true, std::string(reader.get_raw(read_count(reader) * size_of(dtype)))});
    }
    switch (code) {
      case kNull: return;
      case kString: return add({.name = name, .bytes = reader.get_text()});
      case kUuid: return add({.name = name, .bytes = to_hex(reader.get_raw(2 * sizeof(std::int64_t)))});
      case kDate:
      case kTime: return number(reader, name, DType::int64);
      case kTimestamp:
        number(reader, name, DType::int64);
        reader.get<std::int32_t>();  // Nanoseconds.
        return;
      case kEnum:
      case kBinaryEnum: skip_class(reader); return number(reader, name, DType::int32);
      case kDecimal: return decimal(reader, name);
      case kEnumArray:
      case kObjectArray: skip_class(reader); [[fallthrough]];
      case kStringArray:  // Each item of these arrays has a code of its own, since it may be null.
      case kUuidArray:
      case kDateArray:
      case kDecimalArray:
      case kTimestampArray:
      case kTimeArray:
      case kCollection:
      case kMap: return items(reader, name, code, depth);
      case kWrapped: {
        Reader inside(reader.get_raw(read_count(reader)));
        inside.get_raw(reader.get<std::uint32_t>());
        return value(inside, name, depth + 1);
      }
      case kObject: return object(reader, whole, name, depth);
      default: fail("a value in Ignite has type code ", static_cast<int>(code), ", which Covey does not read");
    }
  }

 private:
  static std::string within(const std::string& outer, const std::string& name) {
    return outer.empty() ? name : cat(outer, ".", name);
  }

  static void skip_class(Reader& reader) {
    if (reader.get<std::int32_t>() != 0) return;
    reader.get<Code>();  // A class that the cluster does not know goes by its name.
    reader.get_text();
  }

  void add(Field field) { into_.push_back(std::move(field)); }

  void number(Reader& reader, const std::string& name, DType dtype) {
    add({name, dtype, false, std::string(reader.get_raw(size_of(dtype)))});
  }

  // A scale, and then a big-endian magnitude whose first bit is the sign.
  void decimal(Reader& reader, const std::string& name) {
    const auto scale = static_cast<double>(reader.get<std::int32_t>());
    std::string digits = reader.get_text();
    const bool negative = !digits.empty() && (digits[0] & 0x80) != 0;
    if (negative) digits[0] &= 0x7f;
    double magnitude = 0;
    for (const char digit : digits) magnitude = 256 * magnitude + static_cast<unsigned char>(digit);
    add({name, DType::float64, false, Writer().put((negative ? -magnitude : magnitude) / std::pow(10, scale)).bytes()});
  }

  void items(Reader& reader, const std::string& name, std::uint8_t code, int depth) {
    const std::size_t count = read_count(reader);
    if (code == kCollection || code == kMap) reader.get<std::uint8_t>();  // Which of Java's kinds.
    for (std::size_t index = 1; index <= count; ++index) {
      Fields key;
      if (code == kMap) Parser(key, find_type_).value(reader, "", depth + 1);
      value(reader, within(name, key.size() == 1 && !key[0].dtype ? key[0].bytes : cat(index)), depth + 1);
    }
  }

  // A header, the fields one after another, and a footer with their places, and their ids unless it is compact.
  void object(Reader& reader, std::string_view whole, const std::string& name, int depth) {
    constexpr std::size_t kHeaderBytes = 24;
    enum Flags : std::uint16_t { kHasSchema = 2, kHasRaw = 4, kByteOffsets = 8, kShortOffsets = 16, kCompact = 32 };
    reader.get<std::uint8_t>();
    const auto flags = reader.get<std::uint16_t>();
    const auto [type, hash, length, schema, footer_at] = reader.get<std::array<std::int32_t, 5>>();
    reader.get_raw(static_cast<std::size_t>(length) - kHeaderBytes);
    if ((flags & kHasSchema) == 0) return;
    Reader footer(whole.substr(0, length - ((flags & kHasRaw) != 0 ? sizeof(std::int32_t) : 0)));
    Reader fields(footer.get_raw(footer_at));
    fields.get_raw(kHeaderBytes);
    if (!find_type_) fail("Ignite sent an object where a plain value belongs");
    const BinaryType known = find_type_(type, schema);
    const auto ids = known.schemas.find(schema);
    for (std::size_t index = 0; !footer.rest().empty(); ++index) {
      const bool is_listed = ids != known.schemas.end() && index < ids->second.size();
      const auto id = (flags & kCompact) == 0 ? footer.get<std::int32_t>() : is_listed ? ids->second[index] : 0;
      footer.get_raw((flags & kByteOffsets) != 0 ? 1 : (flags & kShortOffsets) != 0 ? 2 : 4);
      value(fields, within(name, known.names.contains(id) ? known.names.at(id) : cat(index + 1)), depth + 1);
    }
  }

  Fields& into_;
  const FindType& find_type_;
};

}  // namespace

void read_value(Reader& reader, const std::string& name, Fields& into, const FindType& find_type) {
  Parser(into, find_type).value(reader, name, 0);
}

std::optional<std::string> read_plain(Reader& reader) {
  Fields fields;
  read_value(reader, "", fields, {});
  return fields.empty() ? std::nullopt : std::optional(std::move(fields[0].bytes));
}

std::size_t read_count(Reader& reader) {
  const auto count = reader.get<std::uint32_t>();
  if (count > reader.rest().size()) fail("Ignite announced ", count, " items in ", reader.rest().size(), " bytes");
  return count;
}

void write_null(Writer& writer) { writer.put(kNull); }
void write_text(Writer& writer, std::string_view text) { writer.put(kString).put_text(text); }

void write_field(Writer& writer, const Field& field) {
  if (!field.dtype) return write_text(writer, field.bytes);
  const auto kind = std::ranges::find(kNumbers, *field.dtype) - kNumbers.begin();
  if (kind == std::ssize(kNumbers)) fail("Ignite has no type for ", name_of(*field.dtype));
  writer.put<std::uint8_t>((field.is_array ? kByteArray : kByte) + kind);
  if (field.is_array) writer.put<std::uint32_t>(field.bytes.size() / size_of(*field.dtype));
  writer.put_raw(field.bytes.data(), field.bytes.size());
}

void write_map(Writer& writer, const Fields& fields) {
  constexpr std::uint8_t kLinked = 2;
  writer.put(kMap).put<std::uint32_t>(fields.size()).put(kLinked);
  for (const Field& field : fields) {
    write_text(writer, field.name);
    write_field(writer, field);
  }
}

std::int32_t cache_id(std::string_view name) {
  std::uint32_t hash = 0;
  for (const char letter : name) {
    if (static_cast<unsigned char>(letter) >= 0x80) fail("the name of a cache must be ASCII, and '", name, "' is not");
    hash = 31 * hash + letter;
  }
  return static_cast<std::int32_t>(hash);
}

}  // namespace covey::store::ignite
