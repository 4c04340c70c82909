#include "cluster/doctor.h"

#include <csignal>

#include "base/digest.h"
#include "base/text.h"
#include "cluster/client.h"
#include "cluster/host_session.h"
#include "cluster/hosts.h"
#include "cluster/installation.h"
#include "cluster/python_facts.h"
#include "group/discovery.h"
#include "plan/words.h"

namespace covey::cluster {
namespace {

using nlohmann::json;
using enum Finding::Status;

constexpr std::size_t kMaxHosts = 256;
constexpr double kLongestTimeout = 10;
constexpr double kCallTimeout = 3;

struct Patient {
  std::string host;  // It is empty for the doctor's own host.
  int number = 0;
  std::unique_ptr<HostSession> probe;
  json facts;
  std::vector<std::string> addresses;

  [[nodiscard]] std::string name() const { return host.empty() ? "localhost" : host; }
};

Finding explain_silence(const Patient& patient) {
  constexpr int kOfSsh = 255;
  constexpr int kUnknownVerb = 2;
  const std::string host = patient.name();
  const std::string& words = patient.probe->last_complaint();
  const auto status = patient.probe->status();
  const auto says = [&](std::string_view part) { return lower(words).find(part) != std::string::npos; };
  if (status == kUnknownVerb) return {"version", host, fault, "it has an older Covey", "install this release there"};
  if (status && status != kOfSsh) {
    return {"version", host, fault, cat("Covey does not start there: ", words),
            cat("install a build for that machine at ", own_executable().string(), ", or on the PATH that `ssh ", host,
                " COMMAND` gets")};
  }
  const std::string remedy =
      says("resolve")             ? "check the name's spelling, or give the host's address"
      : says("permission denied") ? cat("Covey cannot type a password: run `ssh-copy-id ", host, "`")
      : says("host key")          ? cat("run `ssh ", host, "` once, and check the key that it shows")
      : says("refused")           ? "start an ssh server there, such as Debian's openssh-server"
                                  : "check that it is on, on this network, and that its firewall lets ssh in";
  return {"ssh", host, fault, words.empty() ? "it does not answer" : words, remedy};
}

Finding unreadable_key(const std::string& host, const std::string& problem) {
  return {"key", host, fault, problem, "fix that file, or remove it"};
}

Finding compare_pythons(const Patient& patient, const PythonFacts& launching) {
  const std::string own = launching.summary();
  const std::string theirs = patient.facts.value("python", "");
  if (theirs == own) return {"python", patient.name(), ok, theirs};
  return {"python", patient.name(), warning, cat("it has ", theirs, ", and this shell has ", own),
          launching.is_virtual_environment
              ? "`covey run` builds an environment like this one there, which needs a package index"
              : "launch from a virtual environment or a folder with requirements.txt, so that `covey run` builds one "
                "there"};
}

using Calls = std::vector<std::pair<std::size_t, std::size_t>>;

// Every host calls every other, and is in one call of a round at most. If it sent and received at once,
// acknowledgements would queue in a slow direction, and the sound one would seem slow too.
std::vector<Calls> rounds_of_calls(std::size_t hosts) {
  std::vector<Calls> rounds;
  std::vector<std::vector<bool>> busy;
  for (std::size_t distance = 1; distance < hosts; ++distance) {
    for (std::size_t from = 0; from < hosts; ++from) {
      const std::size_t to = (from + distance) % hosts;
      std::size_t round = 0;
      while (round < rounds.size() && (busy[round][from] || busy[round][to])) ++round;
      if (round == rounds.size()) rounds.emplace_back(), busy.emplace_back(hosts);
      rounds[round].emplace_back(from, to);
      busy[round][from] = busy[round][to] = true;
    }
  }
  return rounds;
}

class Doctor {
 public:
  Doctor(const std::vector<std::string>& hosts, std::string version, std::function<void(const Finding&)> report)
      : version_(std::move(version)), report_(std::move(report)) {
    if (hosts.size() > kMaxHosts) fail("that is ", hosts.size(), " hosts; the doctor takes ", kMaxHosts, " at a time");
    for (const Placement& place : place_workers(hosts, 0)) {
      if (place.local_rank == 0) patients_.push_back({place.host, place.host_index});
    }
    first_ = patients_[0].host;
  }

  void run() {
    const Signals ignored{SIGPIPE};
    const double timeout = std::min(settings_.timeout, kLongestTimeout);
    std::vector<std::string> hosts(patients_.size());
    std::ranges::transform(patients_, hosts.begin(), &Patient::host);
    bring_covey_to(hosts, timeout);
    const PythonFacts python = PythonFacts::of("python3").value_or(PythonFacts());
    const std::string challenge = to_hex(random_bytes(16));
    json greeting = {
        {"key", to_hex(random_bytes(32))},    {"challenge", challenge},           {"tls", settings_.tls},
        {"first_port", settings_.first_port}, {"last_port", settings_.last_port}, {"is_alone", patients_.size() == 1}};
    greeting["python"] = python.executable;
    for (Patient& patient : patients_) {
      patient.probe = std::make_unique<HostSession>(patient.host, "examinee", timeout);
      greeting["number"] = patient.number;
      patient.probe->ask(greeting);
    }
    const Deadline deadline(2 * timeout);
    std::erase_if(patients_, [&](Patient& patient) { return !admit(patient, deadline); });
    for (const Patient& patient : patients_) report_(compare_pythons(patient, python));
    check_keys(challenge);
    std::erase_if(patients_, [&](const Patient& patient) { return !has_port(patient); });
    check_links();
  }

 private:
  bool admit(Patient& patient, Deadline deadline) {
    const auto facts = patient.probe->answer(deadline);
    if (!facts) return report_(explain_silence(patient)), false;
    patient.facts = *facts;
    const std::string version = facts->at("version");
    if (version != version_ || facts->at("wire") != net::kWireVersion) {
      report_({"version", patient.name(), fault,
               cat("it has Covey ", version, " with wire version ", facts->at("wire"), ", and this is ", version_,
                   " with ", net::kWireVersion),
               "install the same release on every host"});
      return false;
    }
    report_({"host", patient.name(), ok,
             cat("Covey ", version, ", ", facts->at("cores"), " cores, ", facts->at("memory_mib"), " MiB, ",
                 facts->at("gpus"), " GPUs")});
    patient.addresses = facts->at("addresses");
    patient.addresses.insert(patient.addresses.begin(),
                             patient.host.empty() ? net::host_name() : network_name(patient.host));
    return true;
  }

  void check_keys(const std::string& challenge) const {
    std::string own;
    try {
      own = find_cluster_key();
    } catch (const Error& error) {
      if (std::ranges::count(patients_, "", &Patient::host) == 0) report_(unreadable_key("this host", error.what()));
    }
    std::string holder = "this host";
    std::string proof = own.empty() ? "" : to_hex(hmac_sha256(own, challenge));
    for (const Patient& patient : patients_) {
      if (!proof.empty()) break;
      proof = patient.facts.value("key", "");
      holder = patient.name();
    }
    const std::string remedy =
        cat("copy the key of ", holder, " to ~/.local/state/covey/key there, or set the same COVEY_KEY on both");
    for (const Patient& patient : patients_) {
      const std::string theirs = patient.facts.value("key", "");
      if (patient.facts.contains("key_problem")) {
        report_(unreadable_key(patient.name(), patient.facts["key_problem"]));
      } else if (theirs == proof) {
        report_({"key", patient.name(), ok,
                 proof.empty() ? "none is set; `covey run` makes one for each job" : "it has the key"});
      } else if (theirs.empty()) {
        report_({"key", patient.name(), warning, "it has none, which only `covey run` can do without", remedy});
      } else {
        report_({"key", patient.name(), fault, cat("it has another key than ", holder), remedy});
      }
    }
  }

  [[nodiscard]] bool has_port(const Patient& patient) const {
    if (patient.facts.contains("port")) return true;
    report_({"ports", patient.name(), fault, "every port of COVEY_PORTS is taken",
             "stop the processes that use them, or widen the range"});
    return false;
  }

  void check_links() {
    constexpr double kMeasuringSeconds = 30;
    std::vector<Finding> links;
    for (const auto& calls : rounds_of_calls(patients_.size())) {
      double patience = 0;
      for (const auto& [from, to] : calls) {
        const Patient& called = patients_[to];
        patients_[from].probe->ask({{"hosts", called.addresses},
                                    {"number", called.number},
                                    {"port", called.facts["port"]},
                                    {"timeout", kCallTimeout}});
        patience = std::max(patience, 2 * kCallTimeout * static_cast<double>(called.addresses.size()));
      }
      const Deadline deadline(patience + kMeasuringSeconds);
      for (const auto& [from, to] : calls) {
        const auto found = patients_[from].probe->answer(deadline);
        if (!found) return report_(explain_silence(patients_[from]));
        judge_call(patients_[from], patients_[to], *found, links);
      }
    }
    for (const auto& [pair, problem] : failed_calls_) report_(judge_failure(*pair.first, *pair.second, problem));
    double best = 0;
    for (const Finding& finding : links) best = std::max(best, finding.link.value_or(net::LinkQuality{}).rate);
    std::ranges::sort(links, {}, &Finding::subject);
    for (Finding& finding : links) report_(judge_speed(std::move(finding), best));
  }

  void judge_call(const Patient& caller, const Patient& called, const json& found, std::vector<Finding>& links) {
    const std::string subject = cat(caller.name(), " to ", called.name());
    if (found.contains("problem")) {
      failed_calls_[{&caller, &called}] = found["problem"];
      return;
    }
    if (found.contains("name_problem") && called.host == first_) {
      report_({"name", subject, warning,
               cat("other frameworks and launchers call the first host by name, which fails: ",
                   found["name_problem"].get<std::string>()),
               cat("add `", found.at("address").get<std::string>(), " ", called.addresses[0], "` to /etc/hosts on ",
                   caller.name(), ", or give the host by that address")});
    }
    links.push_back({.check = "link",
                     .subject = cat(called.name(), " to ", caller.name()),
                     .link = net::LinkQuality{found.at("rate"), found.at("delay")}});
  }

  // Gateways need one of the two to dial the other, or a third host that has such a link with both.
  [[nodiscard]] Finding judge_failure(const Patient& caller, const Patient& called, const std::string& problem) const {
    const auto are_linked = [&](const Patient& one, const Patient& other) {
      return &one != &other && !(failed_calls_.contains({&one, &other}) && failed_calls_.contains({&other, &one}));
    };
    const auto relay = std::ranges::find_if(
        patients_, [&](const Patient& third) { return are_linked(caller, third) && are_linked(called, third); });
    const std::string subject = cat(caller.name(), " to ", called.name());
    const std::string remedy =
        settings_.first_port > 0
            ? cat("let TCP port ", called.facts["port"], " in at ", called.name())
            : cat("let one TCP port in at ", called.name(), ", and name it, as in COVEY_PORTS=29500");
    if (are_linked(caller, called))
      return {"connection", subject, ok, cat(problem, "; under `covey run`, ", called.name(), " dials instead")};
    if (relay == patients_.end()) return {"connection", subject, fault, problem, remedy};
    return {"connection", subject, warning,
            cat(problem, "; they would talk through ", relay->name(), ", which is slower"), remedy};
  }

  static Finding judge_speed(Finding finding, double best) {
    constexpr double kGigabit = 125e6;
    constexpr double kStalled = 1e3;
    constexpr double kLongDelay = 2e-3;
    const auto [rate, delay] = finding.link.value_or(net::LinkQuality{});
    finding.detail = cat(plan::link_rate(rate), ", ", fixed(1e3 * delay, 2), " ms");
    const auto advise = [&](Finding::Status status, std::string remedy) {
      finding.status = status;
      finding.remedy = std::move(remedy);
    };
    if (rate < kStalled) {
      advise(fault, "small packets pass and large ones do not: give both ends and all between them the same MTU");
    } else if (rate < kGigabit / 4) {
      advise(warning,
             rate < best / 4
                 ? "other links are much faster: check this one's cable and switch port, or avoid Wi-Fi"
                 : "use a gigabit cable, or strategy local-sgd; `covey plan --link` tells what a job would gain");
    } else if (delay > kLongDelay) {
      advise(warning, "a step waits for several such delays: avoid Wi-Fi and VPNs, or use a larger batch");
    }
    return finding;
  }

  GroupOptions settings_ = discover_settings(get_variable);
  std::string version_;
  std::function<void(const Finding&)> report_;
  std::vector<Patient> patients_;
  std::string first_;
  std::map<std::pair<const Patient*, const Patient*>, std::string> failed_calls_;
};

}  // namespace

void examine(const std::vector<std::string>& hosts, const std::string& version,
             const std::function<void(const Finding&)>& report) {
  Doctor(hosts, version, report).run();
}

Finding examine_cluster(const std::string& url) {
  try {
    const ClusterClient client(url, cluster_secret(false));
    client.check_key(false);
    const std::size_t nodes = client.nodes().size();
    if (nodes == 0)
      return {"cluster", "store", warning, "it has no agents", "start `covey agent --cluster URL` on each host"};
    return {"cluster", "store", ok, cat("it takes this host's key, and has ", counted(nodes, "agent"))};
  } catch (const store::Unavailable& error) {
    return {"cluster", "store", fault, error.what(),
            "start the first `covey agent` or Ignite there, and let its port in"};
  } catch (const Error& error) {
    return {"cluster", "store", fault, error.what(),
            "give this host the cluster's key, and the same --tls as its agents"};
  }
}

}  // namespace covey::cluster
