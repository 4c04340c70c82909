#pragma once

#include <nlohmann/json.hpp>

namespace covey::record {

using Json = nlohmann::ordered_json;

/// Names come from users and hosts, and need not be UTF-8.
inline std::string as_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

}  // namespace covey::record
