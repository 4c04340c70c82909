#pragma once

#include <functional>
#include <map>

#include "base/bytes.h"
#include "covey/buffer.h"

/// Apache Ignite's binary form of values.
namespace covey::store::ignite {

/// A number, an array of numbers, or text. Parts of a nested value have dotted names; those of a list count from 1.
struct Field {
  std::string name;
  std::optional<DType> dtype;  ///< Nothing for text. Java's bytes are uint8.
  bool is_array = false;
  std::string bytes;

  bool operator==(const Field&) const = default;
};

using Fields = std::vector<Field>;

/// What the cluster knows of a class.
struct BinaryType {
  std::map<std::int32_t, std::string> names;                  ///< By the field's id.
  std::map<std::int32_t, std::vector<std::int32_t>> schemas;  ///< The fields' ids, by the schema's.
};

using FindType = std::function<const BinaryType&(std::int32_t type, std::int32_t schema)>;

/// Appends the parts of the next value. Null has none.
void read_value(Reader& reader, const std::string& name, Fields& into, const FindType& find_type);
/// Reads a value that has one part and returns its bytes, or nothing for null.
std::optional<std::string> read_plain(Reader& reader);
/// Reads a count, and refuses one that is larger than the number of bytes left.
std::size_t read_count(Reader& reader);

void write_null(Writer& writer);
void write_text(Writer& writer, std::string_view text);
void write_field(Writer& writer, const Field& field);
/// Writes the fields as a Java LinkedHashMap, keyed by their names.
void write_map(Writer& writer, const Fields& fields);

/// Java's String.hashCode(), which identifies a cache.
std::int32_t cache_id(std::string_view name);

}  // namespace covey::store::ignite
