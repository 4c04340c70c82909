#pragma once

#include <string_view>

/// The doctor's helper on one host. It answers each line of JSON on its standard input with one behind kMark: first
/// with the host's facts and the port that it listens on, and then with what it found on calling another helper.
namespace covey::cluster {

int run_doctor_probe(std::string_view version);

}  // namespace covey::cluster
