#pragma once

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "store/bundle.h"

/// Records are JSON objects with a version. A field that a record lacks has its default, so fields can be added.
namespace covey::store {

constexpr int kRecordVersion = 1;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Bundle, id, blobs)

template <class T>
std::string to_record(const T& value) {
  nlohmann::json fields = value;
  fields["version"] = kRecordVersion;
  try {
    return fields.dump();
  } catch (const nlohmann::json::exception&) {
    fail("commands, names and variables must be UTF-8 text");
  }
}

template <class T>
T from_record(std::string_view text) {
  try {
    const auto fields = nlohmann::json::parse(text);
    if (fields.at("version").get<int>() > kRecordVersion)
      fail("the store holds records of a newer Covey; install the same release on every host");
    return fields.get<T>();
  } catch (const nlohmann::json::exception& error) {
    fail("a record in the store is damaged: ", error.what());
  }
}

/// Returns a default-constructed T if there is no such record.
template <class T>
T read_record(Store& store, Table table, const std::string& key) {
  const Value text = store.get(table, key);
  return text ? from_record<T>(*text) : T();
}

template <class T>
std::vector<T> records_in(const Listing& listing, const std::string& prefix) {
  std::vector<T> records;
  for (const auto& [key, text] : listing) {
    if (key.starts_with(prefix)) records.push_back(from_record<T>(text));
  }
  return records;
}

}  // namespace covey::store
