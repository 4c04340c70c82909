#pragma once

namespace covey::cluster {

/// Runs one host's gateway for LaunchGateways, until its standard input ends or falls silent.
int run_gateway_host();

}  // namespace covey::cluster
