#pragma once

#include <string_view>

/// Runs the probe that `covey doctor` starts on each host. It answers each line of JSON on its standard input with one
/// that begins with kMark: first the host's facts and its own port, and then the results of calling another probe.
namespace covey::cluster {

int run_doctor_probe(std::string_view version);

}  // namespace covey::cluster
