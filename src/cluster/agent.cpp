#include "cluster/agent.h"

#include <csignal>
#include <future>

#include "base/digest.h"
#include "base/listing.h"
#include "base/log.h"
#include "cluster/agent_folder.h"
#include "cluster/agent_gateway.h"
#include "cluster/director.h"
#include "cluster/host_usage.h"
#include "cluster/invitation.h"
#include "cluster/process.h"
#include "cluster/runner.h"
#include "cluster/task_variables.h"
#include "group/discovery.h"
#include "group/job_keys.h"
#include "net/doors.h"
#include "store/embedded.h"

namespace covey::cluster {
namespace {

using Phase = Task::Phase;
using store::Table;

// This node's part in one job.
struct Stake {
  std::shared_ptr<JobFolder> folder;
  std::map<int, std::unique_ptr<Runner>> runners;  // By the task's number.
  std::future<JobFolder::Results> packing;
  std::vector<std::string> links;
  std::optional<Result> result;
  std::set<int> started;
};

class Agent {
 public:
  Agent(const ClusterClient& client, const AgentOptions& options, const Signals& signals, AgentFolder& folder,
        AgentGateway& gateway, bool serves_store)
      : client_(client),
        signals_(signals),
        folder_(folder),
        gateway_(gateway),
        lease_(discover_settings(get_variable).timeout),
        renewal_(std::min(5.0, lease_ / 6)),
        given_address_(options.address),
        node_{.id = folder_.id(),
              .life = to_hex(random_bytes(8)),
              .name = options.name.empty() ? net::host_name() : options.name,
              .offered = options.offered,
              .port = gateway.gateway.port(),
              .announced = options.announced.empty()
                               ? ""
                               : net::parse_endpoint(options.announced, "--announce", gateway.gateway.port()).text(),
              .serves_store = serves_store},
        director_(client, node_.life, renewal_) {}

  void run() {
    for (bool is_down = false;; wait()) {
      while (const auto number = signals_.next()) {
        if (*number == SIGINT || *number == SIGTERM) return leave();  // It ignores SIGHUP.
      }
      try {
        attend();
        if (std::exchange(is_down, false)) log("the store answers again");
      } catch (const std::exception& error) {
        if (!has_joined_ && dynamic_cast<const store::Unavailable*>(&error) == nullptr) throw;
        if (!std::exchange(is_down, true))
          log(error.what(), "; running tasks continue, and all else waits for the store");
        director_.distrust_absence();
        next_renewal_ = next_look_ = Deadline(0);
        std::this_thread::sleep_for(Seconds(0.3));
      }
    }
  }

 private:
  void wait() {
    const bool is_changing = std::ranges::any_of(jobs_, [](const Job& job) {
      return job.state > Job::State::running || std::ranges::any_of(job.tasks, [](const Task& task) {
               return task.is_active() && task.phase != Phase::running;
             });
    });
    std::array entries = {pollfd{.fd = signals_.fd(), .events = POLLIN}, waker_.entry()};
    net::poll_for(entries, std::min(renewal_, is_changing ? 0.05 : 0.4));
    waker_.reset();
  }

  void attend() {
    constexpr double kBusyLookSeconds = 0.5;
    constexpr double kIdleLookSeconds = 10;
    if (seconds_since(std::exchange(attended_, Clock::now())) > 2 * renewal_) director_.distrust_absence();
    if (next_renewal_.passed()) renew();
    const bool leads = director_.hold_lease();
    const store::Value bell = client_.bell();
    if (bell != bell_ || next_look_.passed() || leads != leads_) {
      if (leads) director_.direct(folder_.ended_jobs());
      look();
      bell_ = bell;
      leads_ = leads;
      next_look_ = Deadline(leads && !jobs_.empty() ? kBusyLookSeconds : kIdleLookSeconds);
    }
    for (const Job& job : jobs_) {
      if (!folder_.ended_jobs().contains(job.id) && std::ranges::count(job.nodes, node_.id) > 0) serve(job);
    }
  }

  void renew() {
    if (!has_joined_) client_.check_key(true);
    client_.store().get(Table::live, kNodePrefix + node_.id);  // Only a connection tells which address it leaves from.
    node_.addresses = net::interface_addresses();
    node_.address = given_address_.empty() ? client_.store().own_address() : given_address_;
    node_.used = usage_.read();
    node_.closed_peers = gateway_.problems();
    client_.store().put(Table::live, kNodePrefix + node_.id, encode(node_), lease_);
    next_renewal_ = Deadline(renewal_);
    if (std::exchange(has_joined_, true)) return;
    client_.ring();
    log(node_.name, " offers ", node_.offered.cores, " cores, ", node_.offered.memory_mib, " MiB and ",
        node_.offered.gpus, " GPUs to ", store::Url::parse(client_.url()).text());
  }

  void look() {
    std::vector<Job> jobs = client_.jobs(Table::live);
    for (const Job& old : jobs_) {
      if (std::ranges::count(jobs, old.id, &Job::id) > 0) continue;
      std::optional<Job> job = client_.job(old.id);
      job && job->state != Job::State::ended
          ? jobs.push_back(std::move(*job))
          : close(old.id, job && job->results.contains(node_.id) && job->results.at(node_.id).problem.empty());
    }
    jobs_ = std::move(jobs);
    const bool has_jobs =
        std::ranges::any_of(jobs_, [&](const Job& job) { return std::ranges::count(job.nodes, node_.id) > 0; });
    gateway_.follow(node_, jobs_, has_jobs ? client_.nodes() : std::vector<Node>(),
                    store::Url::parse(client_.url()).nodes.front().host);
  }

  // A folder stays unless its results are safely in the store.
  void close(const std::string& id, bool has_results) {
    folder_.remember_as_ended(id);
    const auto stake = stakes_.extract(id);
    if (stake && stake.mapped().folder && has_results) stake.mapped().folder->remove();
  }

  void serve(const Job& job) {
    Stake& stake = stakes_[job.id];
    if (!stake.folder) stake.folder = std::make_shared<JobFolder>(folder_.folder_of(job.id), job.id, node_.id);
    for (const Task& task : job.tasks) {
      if (task.life != node_.life || !task.is_active()) continue;
      if (task.phase == Phase::placed && !stake.started.contains(task.number)) {
        stake.runners.emplace(task.number, std::make_unique<Runner>(client_.store(), job, task, stake.folder, waker_));
        stake.started.insert(task.number);
      }
      if (stake.runners.contains(task.number)) steer(job, task, *stake.runners[task.number], *stake.folder);
    }
    // A task that the director gave up on while this node was cut off is killed here.
    std::erase_if(stake.runners, [&](const auto& entry) {
      const auto task = std::ranges::find(job.tasks, entry.first, &Task::number);
      if (task != job.tasks.end() && task->is_active()) return false;
      entry.second->halt(0);
      return entry.second->report().phase == Phase::ended;
    });
    if (job.state == Job::State::collecting && !job.results.contains(node_.id) && stake.runners.empty())
      collect(job, stake);
  }

  void steer(const Job& job, const Task& task, Runner& runner, JobFolder& folder) {
    const auto has_port = [](const Task& other) { return other.joins || other.port != 0; };
    if (task.halt >= 0) {
      runner.halt(task.halt);
    } else if (task.phase == Phase::ready && (task.joins || std::ranges::all_of(job.tasks, has_port)) &&
               gateway_.gateway.is_settled()) {
      runner.start(command_of(job.request, task), variables_of(job, task, client_, node_));
    }
    const Runner::Report report = runner.report();
    // Flushing after the report keeps a task's end from arriving before its last output.
    runner.output().flush(client_.store());
    folder.journal.flush(client_.store(), report.phase == Phase::ended);
    if (report.phase <= task.phase) return;
    client_.change(job.id, [&](Job& stored) {
      const auto own = std::ranges::find(stored.tasks, task.number, &Task::number);
      if (own == stored.tasks.end() || own->phase >= report.phase) return;
      own->phase = report.phase;
      own->port = report.port;
      own->status = report.phase == Phase::ended ? report.status : 0;
      own->victim = report.victim;
      own->hopeless = report.hopeless;
    });
    waker_.wake();
  }

  // Tasks run this host's own Covey, wherever that is installed.
  static std::vector<std::string> command_of(const Request& request, const Task& task) {
    if (task.role == Task::Role::server && !request.own_servers) return {};
    std::vector<std::string> command = request.command;
    if (!command.empty() && command[0] == "covey") command[0] = own_executable();
    return command;
  }

  void collect(const Job& job, Stake& stake) {
    if (!stake.result && !stake.packing.valid())
      stake.packing = std::async(std::launch::async,
                                 [this, folder = stake.folder] { return folder->pack_results(client_.store()); });
    if (!stake.result && stake.packing.wait_for(Seconds(0.02)) != std::future_status::ready) return;
    try {
      if (!stake.result) {
        JobFolder::Results packed = stake.packing.get();
        stake.result = {.bundle = packed.bundle};
        stake.links = std::move(packed.links);
      }
    } catch (const store::Unavailable&) {
      throw;
    } catch (const std::exception& error) {
      stake.result = {
          cat("the results on ", node_.name, " stay in ", stake.folder->path().string(), ": ", error.what())};
    }
    client_.change(job.id, [&](Job& stored) {
      const Result result = stake.result.value_or(Result());
      if (!stored.results.emplace(node_.id, result).second) return;
      if (!result.problem.empty()) stored.note(seconds_since_1970(), result.problem);
      if (!stake.links.empty()) stored.note(seconds_since_1970(), describe_links(stake.links));
    });
  }

  [[nodiscard]] std::string describe_links(std::span<const std::string> links) const {
    constexpr std::size_t kMaxNamed = 10;
    std::string text = cat(kLinksEvent, ": ", node_.name, " had ", some_of(links, kMaxNamed));
    // A record holds UTF-8 text, and a file's name need not be that.
    std::ranges::replace_if(text, [](unsigned char byte) { return byte > '~'; }, '?');
    return text;
  }

  // An elastic job goes on without this node's workers. Workers of any other job get their grace period to save.
  void leave() {
    std::vector<Runner*> runners;
    for (const Job& job : jobs_) {
      bool is_elastic = false;
      if_store_answers([&] { is_elastic = client_.store().get(Table::live, JobKeys(job.id).roster).has_value(); });
      for (const auto& [number, runner] : stakes_[job.id].runners)
        runners.emplace_back(runner.get())->halt(is_elastic ? 0 : job.request.grace);
    }
    for (Runner* runner : runners) {
      for (; runner->report().phase != Phase::ended; std::this_thread::sleep_for(Seconds(0.02))) {
        if (next_renewal_.passed()) if_store_answers([&] { renew(); });
      }
      if_store_answers([&] { runner->output().flush(client_.store()); });
    }
    if_store_answers([&] {
      client_.store().put(Table::live, kNodePrefix + node_.id, {});
      director_.give_up_lease();
      client_.ring();
    });
  }

  void if_store_answers(const std::function<void()>& action) {
    try {
      if (!has_given_up_) action();
    } catch (const Error& error) {
      log(error.what());
      has_given_up_ = true;
    }
  }

  const ClusterClient& client_;
  const Signals& signals_;
  AgentFolder& folder_;
  AgentGateway& gateway_;
  double lease_;
  double renewal_;
  std::string given_address_;
  UsageMeter usage_;
  Node node_;
  Director director_;
  net::Waker waker_;
  std::vector<Job> jobs_;
  std::map<std::string, Stake> stakes_;
  store::Value bell_;
  Deadline next_renewal_{0};
  Deadline next_look_{0};
  Clock::time_point attended_ = Clock::now();
  bool has_joined_ = false;
  bool leads_ = false;
  bool has_given_up_ = false;
};

// A key that the user has set is theirs to hand out, and is not printed.
void invite(const AgentOptions& options, const net::Secret& secret) {
  std::vector<std::string> endpoints;
  for (const std::string& host : options.address.empty() ? net::interface_addresses() : std::vector{options.address})
    endpoints.push_back(net::Endpoint{host, options.port}.text());
  if (endpoints.empty()) endpoints = {net::Endpoint{net::host_name(), options.port}.text()};
  if (!options.announced.empty())
    endpoints = {net::parse_endpoint(options.announced, "--announce", options.port).text()};
  if (key_from(get_variable).empty())
    return log("to add a machine, run this there, and keep it as secret as a password: ",
               invitation_to(endpoints, secret));
  log("other hosts join with the same key and: covey agent --cluster covey://", endpoints.front());
}

}  // namespace

int run_agent(const AgentOptions& options) {
  if (const auto invitation = get_variable(kJoinVariable))
    accept_invitation(*invitation, is_on(get_variable, "COVEY_TLS"));
  const Signals signals{SIGINT, SIGTERM, SIGHUP, SIGPIPE};
  std::string url = options.cluster.empty() ? default_cluster() : options.cluster;
  const net::Secret secret = cluster_secret(url.empty() || store::Url::parse(url).is_ignite);
  AgentFolder folder;
  AgentGateway gateway(folder.id(), secret);
  std::optional<store::Server> server;
  if (url.empty()) {
    url = cat("covey://", net::kLoopback, ":", options.port);
    if (auto listeners = net::listen_for_peers(false, {options.port, options.port}, ""); !listeners.empty()) {
      gateway.gateway.share_port(options.port);
      server.emplace(store::open_sqlite(home() / "cluster.sqlite"), std::move(listeners), secret,
                     [&](net::Socket caller) { gateway.gateway.admit(std::move(caller)); });
      invite(options, secret);
    }
  }
  if (!server) gateway.gateway.listen(ports_from(get_variable));
  const ClusterClient client(url, secret);
  Agent(client, options, signals, folder, gateway, server.has_value()).run();
  return 0;
}

}  // namespace covey::cluster
