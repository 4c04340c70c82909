#pragma once

#include <string>

#include "net/handshake.h"

/// One line joins a host to a cluster. It holds the key and the store's addresses, in a variable, where other users of
/// that host cannot read them.
namespace covey::cluster {

constexpr const char* kJoinVariable = "COVEY_JOIN";

/// Returns the command that joins the store at one of `endpoints`.
std::string invitation_to(const std::vector<std::string>& endpoints, const net::Secret& secret);

/// Finds the cluster that the variable's `value` names, and keeps its key and address in home() for later commands.
void accept_invitation(const std::string& value, bool tls);

}  // namespace covey::cluster
