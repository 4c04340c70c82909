#include "cluster/launch_placement.h"

#include "base/digest.h"
#include "base/text.h"
#include "cluster/shared_settings.h"
#include "cluster/sync.h"
#include "covey/error.h"
#include "net/doors.h"
#include "net/peer_links.h"

namespace covey::cluster {

LaunchPlacement::LaunchPlacement(const Launch& job, std::string key, double timeout)
    : rendezvous_port(std::to_string(job.port)),
      job_(job),
      key_(std::move(key)),
      id_(to_hex(random_bytes(16))),
      timeout_(timeout),
      placements_(place_workers(job.hosts, job.workers)),
      ranks_(members()) {
  if (job.min_workers > ranks_) fail("--min is ", job.min_workers, ", but the job has ", ranks_, " workers");
  for (const Placement& server : place_servers(job.server_hosts, job.servers, placements_))
    placements_.push_back(server);
  address_ = network_name_of(0);
}

std::vector<std::string> LaunchPlacement::remote_hosts() const {
  std::vector<std::string> hosts;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!host_of(rank).empty() && placements_[rank].local_rank == 0) hosts.push_back(host_of(rank));
  }
  return hosts;
}

bool LaunchPlacement::is_all_here() const { return std::ranges::count(placements_, "", &Placement::host) == members(); }

std::string LaunchPlacement::address_of(int member) const {
  return routing.uses_gateways ? gateway_of(host_of(member)) : network_name_of(member);
}

std::string LaunchPlacement::gateway_of(const std::string& host) const {
  return net::gateway_address_of(cat(id_, " ", host));
}

std::string LaunchPlacement::network_name_of(int member) const {
  if (!host_of(member).empty()) return network_name(host_of(member));
  return is_all_here() ? net::kLoopback : net::host_name();
}

std::string LaunchPlacement::label_of(int member) const {
  return member < ranks_ ? cat(member) : cat("server ", member - ranks_);
}

std::string LaunchPlacement::name_of(int member) const {
  const std::string& host = host_of(member);
  return cat(member < ranks_ ? "rank " : "", label_of(member), " (", host.empty() ? net::host_name() : host, ")");
}

Assignment LaunchPlacement::assignment_for(int member, bool joins) const {
  const bool serves = member >= ranks_;
  const Placement& placement = placements_[member];
  Assignment assignment{.command = serves ? std::vector<std::string>() : job_.command,
                        .python = !serves && pythons.contains(placement.host) ? pythons.at(placement.host) : "",
                        .folder = serves ? "." : working_folder(job_, placement.host).string(),
                        .variables = job_.variables,
                        .local_rank = placement.local_rank,
                        .local_size = placement.local_size,
                        .pin = job_.pin && !serves,
                        .choose_port = serves || (member == 0 && job_.port == 0 && !joins),
                        .remote = !placement.host.empty(),
                        .timeout = timeout_,
                        .store_port = serves ? 0 : store_port};
  auto& variables = assignment.variables;
  variables.merge(settings_of(Scope::job));
  variables.merge(settings_of(Scope::launch));
  assignment.defaults = settings_of(Scope::host);
  variables.emplace("PYTHONUNBUFFERED", "1");
  assignment.defaults.emplace("PYTHONBREAKPOINT", "covey._debugger.set_trace");
  variables["COVEY_KEY"] = key_;
  variables["COVEY_RANK"] = variables["COVEY_SIZE"] = variables["COVEY_ADDRESS"] = "";
  for (const char* name : {"COVEY_ROLE", "COVEY_STORE", "COVEY_STORE_KEY", "COVEY_JOB"}) variables[name] = "";
  variables["COVEY_MIN"] = cat(job_.min_workers);
  variables["COVEY_JOINS"] = joins && !serves ? "1" : "0";
  variables["COVEY_TASK"] = cat(member);
  route(member, assignment);
  if (serves) return assignment;
  if (!servers.empty()) variables["COVEY_SERVERS"] = join(servers, ",");
  variables["RANK"] = std::to_string(member);
  variables["WORLD_SIZE"] = std::to_string(ranks_);
  variables["LOCAL_RANK"] = std::to_string(placement.local_rank);
  variables["LOCAL_WORLD_SIZE"] = std::to_string(placement.local_size);
  variables["GROUP_RANK"] = std::to_string(placement.host_index);
  variables["MASTER_ADDR"] = address_;
  variables["MASTER_PORT"] = rendezvous_port;
  return assignment;
}

// MASTER_ADDR stays a real name, for other frameworks.
void LaunchPlacement::route(int member, Assignment& assignment) const {
  constexpr int kSecondsIfBroken = 10;
  auto& variables = assignment.variables;
  variables[net::kGatewayVariable] = routing.uses_gateways ? gateway_of(host_of(member)) : "";
  variables[net::kMasterGatewayVariable] = routing.uses_gateways ? cat(address_, "=", address_of(0)) : "";
  if (!routing.uses_gateways) return;
  if (routing.has_few_ports) variables["COVEY_PORTS"] = "";
  if (routing.has_closed_host) variables.emplace("COVEY_NCCL", "0");
  // The job is started all the same, since a command may need no connection.
  if (routing.is_broken) variables.emplace("COVEY_START_TIMEOUT", cat(kSecondsIfBroken));
  assignment.store_gateway = gateway_of("");
}

}  // namespace covey::cluster
