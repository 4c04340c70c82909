#include "cluster/doctor_probe.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/parallel.h"
#include "base/text.h"
#include "cluster/agent_folder.h"
#include "cluster/client.h"
#include "cluster/host_session.h"
#include "cluster/python_facts.h"
#include "group/discovery.h"
#include "net/control.h"
#include "net/link_quality.h"

namespace covey::cluster {
namespace {

using nlohmann::json;

constexpr double kMeasuringSeconds = 20;
// The greeting includes the host's number, since a wrong address may lead to another host, or back to the caller.
net::Hello hello_to(const json& request) { return {.purpose = net::Purpose::data, .to = request.at("number")}; }

json facts(const json& request, std::string_view version) {
  const Resources here = resources_here();
  json found = {{"version", version},
                {"wire", net::kWireVersion},
                {"name", net::host_name()},
                {"cores", here.cores},
                {"memory_mib", here.memory_mib},
                {"gpus", here.gpus},
                {"addresses", net::interface_addresses()}};
  std::optional<PythonFacts> python = PythonFacts::of(request.value("python", ""));
  if (!python) python = PythonFacts::of("python3");
  found["python"] = python.value_or(PythonFacts()).summary();
  try {
    if (const std::string key = find_cluster_key(); !key.empty())
      found["key"] = to_hex(hmac_sha256(key, request.at("challenge").get<std::string>()));
  } catch (const Error& error) {
    found["key_problem"] = error.what();
  }
  return found;
}

// Calls a host by its name first, as ranks call rank 0, and then by each of its addresses, as ranks call each other.
json call(const json& request, const net::Secret& secret) {
  json found = json::object();
  std::vector<std::string> problems;
  for (const std::string host : request.at("hosts")) {
    try {
      for (const net::Address& address : net::resolve(host, request.at("port"))) try {
          const net::Socket socket = net::dial(address, secret, hello_to(request), Deadline(request.at("timeout")));
          const auto [rate, delay] = net::measure_link(socket, Deadline(kMeasuringSeconds));
          found.update({{"rate", rate}, {"delay", delay}, {"address", address.host()}});
          return found;
        } catch (const net::RefusedError&) {
          problems.push_back(cat(address.text(), ": that is another host or program"));
        } catch (const Error& error) {
          problems.push_back(cat(address.text(), ": ", error.what()));
        }
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
    found.emplace("name_problem", join(problems));
  }
  problems.erase(std::ranges::unique(problems).begin(), problems.end());
  found["problem"] = join(problems);
  return found;
}

// Each caller gets a thread, because one whose link drops large packets blocks its thread for a long time.
void serve(net::Acceptor& acceptor) {
  while (true) {
    auto caller = acceptor.next(Deadline(kMeasuringSeconds), {});
    if (!caller) continue;
    std::thread([socket = std::move(caller->socket)] {
      try {
        net::be_measured(socket, Deadline(kMeasuringSeconds));
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the end that measures reports it.
      }
    }).detach();
  }
}

}  // namespace

int run_doctor_probe(std::string_view version) {
  std::string line;
  if (!std::getline(std::cin, line)) return 1;
  const json first = json::parse(line);
  const net::Secret secret{first.at("key"), first.at("tls")};
  json found = facts(first, version);
  std::vector<net::Socket> listeners;
  const net::Address address = first.at("is_alone") ? net::resolve(net::kLoopback, 0).front() : net::Address::any();
  if (net::Socket listener = net::Socket::listen(address, {first.at("first_port"), first.at("last_port")})) {
    found["port"] = listener.local_address().port();
    listeners.push_back(std::move(listener));
  }
  const auto acceptor = std::make_shared<net::Acceptor>(std::move(listeners), secret, hello_to(first));
  start_background_thread([acceptor] { serve(*acceptor); }).detach();
  answer_session(found);
  while (std::getline(std::cin, line)) answer_session(call(json::parse(line), secret));
  std::_Exit(0);  // A thread may still be in OpenSSL, which exit() would tear down.
}

}  // namespace covey::cluster
