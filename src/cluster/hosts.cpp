#include "cluster/hosts.h"

#include <array>
#include <cmath>

#include "base/text.h"
#include "cluster/installation.h"
#include "cluster/process.h"
#include "group/discovery.h"

namespace covey::cluster {
namespace {

struct Host {
  std::string name;
  int workers = 0;
};

Host parse_host(const std::string& entry) {
  Host host{std::string(trim(entry))};
  const auto colon = host.name.rfind(':');
  // A bare IPv6 address has colons too; with a count it takes brackets.
  if (colon != std::string::npos && colon > 0 && (colon == host.name.find(':') || host.name[colon - 1] == ']')) {
    host.workers = parse_number<int>(host.name.substr(colon + 1)).value_or(0);
    if (host.workers < 1 || host.workers > kMaxRanks)
      fail("in host '", entry, "', a number of workers must follow the colon");
    host.name.resize(colon);
  }
  std::erase_if(host.name, [](char letter) { return letter == '[' || letter == ']'; });
  if (host.name.empty() || host.name.starts_with('-')) fail("'", entry, "' is not a host's name");
  return host;
}

std::vector<std::string> ssh_command() {
  return {"sh", "-c", cat("exec ", get_variable("COVEY_SSH").value_or("ssh"), " \"$@\""), "ssh"};
}

}  // namespace

std::vector<Placement> place_workers(const std::vector<std::string>& hosts, int workers) {
  std::vector<Host> parsed(std::max<std::size_t>(1, hosts.size()));
  std::ranges::transform(hosts, parsed.begin(), parse_host);
  int fixed = 0;
  for (const Host& host : parsed) fixed += host.workers;
  auto open = static_cast<int>(std::ranges::count(parsed, 0, &Host::workers));
  int rest = workers == 0 ? open : workers - fixed;
  if (rest < open || (open == 0 && rest != 0)) {
    fail("-n is ", workers, ", but --hosts asks for ", open == 0 ? "" : "at least ", fixed + open, " workers");
  }
  std::vector<Placement> placements;
  std::vector<std::string> names;
  for (Host& host : parsed) {
    if (host.workers == 0) {
      host.workers = (rest + open - 1) / open;
      rest -= host.workers;
      --open;
    }
    if (std::ranges::count(names, host.name) == 0) names.push_back(host.name);
    const auto index = static_cast<int>(std::ranges::find(names, host.name) - names.begin());
    placements.insert(placements.end(), host.workers,
                      {.host = host.name == "localhost" ? "" : host.name, .host_index = index});
  }
  std::vector<int> counts(names.size());
  for (Placement& placement : placements) placement.local_rank = counts[placement.host_index]++;
  for (Placement& placement : placements) placement.local_size = counts[placement.host_index];
  return placements;
}

std::vector<Placement> place_servers(const std::vector<std::string>& hosts, int servers,
                                     const std::vector<Placement>& workers) {
  std::vector<Placement> places = hosts.empty() ? workers : place_workers(hosts, 0);
  if (hosts.empty()) std::erase_if(places, [](const Placement& place) { return place.local_rank > 0; });
  if (!hosts.empty() && servers > 0 && servers < std::ssize(places))
    fail("--servers is ", servers, ", but --server-hosts asks for at least ", places.size());
  std::vector<Placement> placements(servers == 0 && !hosts.empty() ? places.size() : servers);
  for (std::size_t index = 0; index < placements.size(); ++index)
    placements[index].host = places[index % places.size()].host;
  return placements;
}

std::vector<std::string> over_ssh(const std::string& host, const std::string& script, double timeout) {
  auto words = ssh_command();
  const auto seconds = std::lround(std::ceil(timeout));
  // The user's login shell may be any shell, so it is only asked to start sh.
  words.insert(words.end(), {"-T", "-o", "BatchMode=yes", "-o", cat("ConnectTimeout=", seconds), "-o",
                             cat("ServerAliveInterval=", seconds), "--", host, "sh -c " + shell_quote(script)});
  return words;
}

std::vector<std::string> covey_on(const std::string& host, const std::string& verb, double timeout) {
  if (host.empty()) return {own_executable(), verb};
  std::string places = shell_quote(own_executable());
  if (const auto& own = Installation::own()) places += cat(" ", own->place_of_copy, "/covey/bin/covey");
  return over_ssh(host,
                  cat("for at in ", places, R"(; do [ -x "$at" ] && exec "$at" )", verb, "; done; exec covey ", verb),
                  timeout);
}

bool is_turned_away(std::string_view complaint) {
  return std::ranges::any_of(std::array{"exchange_identification", "Connection closed by", "Connection reset by"},
                             [&](const char* words) { return complaint.find(words) != std::string_view::npos; });
}

std::string network_name(const std::string& host) {
  auto words = ssh_command();
  words.insert(words.end(), {"-T", "-G", "--", host});
  std::string name = host.substr(host.find('@') + 1);
  constexpr std::string_view kKey = "hostname ";
  for (const std::string& line : output_of(words)) {
    if (line.starts_with(kKey)) name = trim(std::string_view(line).substr(kKey.size()));
  }
  return name;
}

std::string shell_quote(const std::string& word) { return "'" + join(split(word, '\''), "'\\''") + "'"; }

}  // namespace covey::cluster
