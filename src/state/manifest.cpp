#include "state/manifest.h"

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/text.h"

namespace covey {
namespace {

using nlohmann::json;

constexpr std::string_view kFormat = "covey-checkpoint";
constexpr int kMaxDepth = 64;

json parse_shallow(const std::string& text) {
  return json::parse(text, [](int depth, json::parse_event_t, json&) {
    if (depth > kMaxDepth) fail("a checkpoint's manifest may nest ", kMaxDepth, " deep at most");
    return true;
  });
}

// The digest covers the values and not the text, so that a change of line ends or indentation does no harm.
std::string digest(const json& fields) { return Sha256().add(fields.dump()).hex(); }

}  // namespace

std::string Manifest::to_json() const {
  json fields = {{"format", kFormat},
                 {"version", base.empty() ? 1 : kVersion},
                 {"step", step},
                 {"updates", updates},
                 {"data", nullptr}};
  if (!base.empty()) fields["base"] = base;
  try {
    fields["extra"] = parse_shallow(extra);
  } catch (const json::exception& error) {
    fail("a checkpoint's extra state must be JSON: ", error.what());
  }
  if (data) {
    fields["data"] = {{"samples", data->samples},
                      {"seed", data->seed},
                      {"epoch", data->position.epoch},
                      {"offset", data->position.offset}};
  }
  for (const auto& [name, file] : files) fields["files"][name] = {{"bytes", file.bytes}, {"sha256", file.sha256}};
  fields["sha256"] = digest(fields);
  return fields.dump(2) + "\n";
}

Manifest Manifest::from_json(const std::string& text, const std::string& source) {
  try {
    json fields = parse_shallow(text);
    if (fields.at("format") != kFormat) fail(source, " is not a Covey checkpoint's manifest");
    if (const int version = fields.at("version"); version < 1 || version > kVersion) {
      fail(source, " has format version ", version, ", and this Covey reads up to ", kVersion, "; upgrade Covey");
    }
    const std::string expected = fields.at("sha256");
    fields.erase("sha256");
    if (digest(fields) != expected) fail(source, " is damaged: its checksum does not match");

    Manifest manifest{.step = fields.at("step"), .updates = fields.at("updates"), .extra = fields.at("extra").dump()};
    manifest.base = fields.value("base", manifest.base);
    if (const json& data = fields.at("data"); !data.is_null()) {
      manifest.data = {data.at("samples"), data.at("seed"), {data.at("epoch"), data.at("offset")}};
    }
    for (const auto& item : fields.at("files").items()) {
      manifest.files[item.key()] = {item.value().at("bytes"), item.value().at("sha256")};
    }
    return manifest;
  } catch (const json::exception& error) {
    fail(source, " is damaged: ", error.what());
  }
}

}  // namespace covey
