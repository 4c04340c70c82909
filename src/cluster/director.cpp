#include "cluster/director.h"

#include "base/log.h"
#include "cluster/task_variables.h"
#include "group/job_keys.h"
#include "state/checkpoint_record.h"

namespace covey::cluster {
namespace {

using store::Table;

constexpr const char* kLease = "director";
constexpr double kLeaseSeconds = 6;
constexpr std::size_t kMaxEndedJobs = 200;

}  // namespace

bool Director::hold_lease() {
  if (!next_lease_.passed()) return leads_;
  store::Store& store = client_.store();
  const store::Value holder = store.get(Table::live, kLease);
  const bool led = std::exchange(leads_, false);
  leads_ = holder.value_or(life_) == life_ && store.swap(Table::live, kLease, holder, life_, kLeaseSeconds);
  if (leads_ && !led) distrust_absence();
  next_lease_ = Deadline(kLeaseSeconds / 3);
  return leads_;
}

void Director::give_up_lease() {
  if (std::exchange(leads_, false)) client_.store().swap(Table::live, kLease, life_, {});
}

void Director::direct(const std::set<std::string>& ended) {
  const auto began = Clock::now();
  const store::Listing live = client_.store().list(Table::live, "");
  if (seconds_since(began) > renewal_) distrust_absence();
  std::vector<Node> nodes;
  std::vector<Job> jobs;
  for (const auto& [key, text] : live) {
    if (key.starts_with(kNodePrefix)) nodes.push_back(decode_node(text));
    if (key.starts_with(kJobPrefix)) jobs.push_back(decode_job(text));
  }
  std::ranges::sort(jobs, {}, &Job::submitted);
  Floor floor(std::move(nodes), jobs);
  for (Job& job : jobs) {
    const std::string key = kJobPrefix + job.id;
    if (ended.contains(job.id) || (job.state == Job::State::waiting && client_.store().get(Table::history, key))) {
      log("job ", job.id, " had already ended, but someone put its record back in the store; removing it");
      client_.store().put(Table::live, key, {});
      continue;
    }
    const std::string before = encode(job);
    advance(job, floor, facts_of(job, live));
    if (const std::string after = encode(job); after != before) {
      const bool is_written = client_.store().swap(Table::live, key, live.at(key), after);
      client_.ring();
      if (!is_written) continue;
    }
    job.state == Job::State::ended ? retire(job, live) : tell_tasks(job, live);
  }
}

Facts Director::facts_of(const Job& job, const store::Listing& live) {
  constexpr double kSecondsBetweenLooks = 2;
  const JobKeys keys(job.id);
  Facts facts{.now = seconds_since_1970(),
              .trusts_absence = trusts_after_.passed(),
              .is_federated = live.contains(keys.federated)};
  if (live.contains(keys.roster)) facts.roster = decode_roster(live.at(keys.roster));
  if (job.request.cache.empty() || job.outcome != Job::Outcome::none) return facts;
  Partitions& known = caches_[job.request.cache];
  if (known.next_look.passed()) {
    try {
      if (!known.cache) known.cache.emplace(job.request.cache, store::Url::parse(client_.url()));
      known.holders = known.cache->holders();
    } catch (const Error& error) {
      known.holders.clear();
      known.problem = error.what();
    }
    known.next_look = Deadline(kSecondsBetweenLooks);
  }
  facts.holders = known.holders;
  facts.problem_with_cache = known.problem;
  return facts;
}

void Director::tell_tasks(const Job& job, const store::Listing& live) const {
  const JobKeys keys(job.id);
  const auto set = [&](const std::string& key, const store::Value& value) {
    if ((live.contains(key) ? store::Value(live.at(key)) : store::Value()) != value)
      client_.store().put(Table::live, key, value);
  };
  std::vector<std::string> servers;
  for (const Task& task : job.tasks) {
    if (task.role == Task::Role::server && task.phase == Task::Phase::running)
      servers.push_back(gateway_endpoint_of(task));
  }
  if (!servers.empty()) set(keys.servers, join(servers, ","));
  if (job.outcome == Job::Outcome::finished) set(keys.ended, "");
  // Workers may have written a roster just as the job was told to restart.
  if (job.state != Job::State::waiting) return;
  set(keys.roster, {});
  set(keys.federated, {});
}

void Director::retire(Job job, const store::Listing& live) const {
  store::Store& store = client_.store();
  const JobKeys keys(job.id);
  job.keeps_folder = job.outcome != Job::Outcome::finished;
  if (!store.get(Table::history, kJobPrefix + job.id)) {
    for (const StoredCheckpoint& copy : store::read_record<StoredCheckpoints>(store, Table::live, keys.checkpoints).all)
      job.checkpoints.push_back({"", copy.folder, copy.bundle});
    store.put(Table::history, kJobPrefix + job.id, encode(job));
  }
  if (!job.keeps_folder) store::remove(store, job.request.bundle);
  for (const auto& [key, text] : live) {
    if (key.starts_with(keys.all)) store.put(Table::live, key, {});
  }
  store.put(Table::live, kJobPrefix + job.id, {});
  client_.ring();
  std::vector<Job> history = client_.jobs(Table::history);
  std::ranges::sort(history, {}, &Job::since);
  for (std::size_t index = 0; index + kMaxEndedJobs < history.size(); ++index) client_.forget(history[index]);
}

}  // namespace covey::cluster
