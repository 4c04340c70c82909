#include "cluster/client.h"

#include <fcntl.h>

#include "base/digest.h"
#include "base/files.h"
#include "base/log.h"
#include "cluster/journal_copy.h"
#include "cluster/output.h"
#include "cluster/process.h"
#include "cluster/recipe.h"
#include "group/discovery.h"
#include "store/connect.h"
#include "store/record.h"
#include "store/url.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;
using store::Table;

constexpr const char* kBell = "bell";
constexpr double kBellSeconds = 3600;  // A write with a lease need not wait for the disk.
constexpr const char* kFoundingMark = "cluster";
constexpr std::size_t kMaxLiveJobs = 1000;

std::string url_or_default(const std::string& url) {
  const std::string chosen = url.empty() ? default_cluster() : url;
  return chosen.empty() ? net::kLoopback : chosen;
}

}  // namespace

fs::path home() {
  if (const auto own = get_variable("COVEY_HOME")) return fs::absolute(*own);
  if (const auto state = get_variable("XDG_STATE_HOME")) return fs::path(*state) / "covey";
  const auto user = get_variable("HOME");
  if (!user) fail("neither COVEY_HOME nor HOME is set");
  return fs::path(*user) / ".local/state/covey";
}

std::string find_cluster_key() {
  if (std::string key = key_from(get_variable); !key.empty()) return key;
  const fs::path path = home() / "key";
  return key_from([&](const std::string& name) {
    return name == "COVEY_KEY_FILE" && fs::exists(path) ? std::optional(path.string()) : std::nullopt;
  });
}

void save_cluster_key(const std::string& key) {
  const fs::path path = home() / "key";
  fs::create_directories(home());
  const net::Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (file && !write_all(file.get(), key + "\n")) fail_errno("cannot write " + path.string());
}

std::string default_cluster() {
  if (const auto url = get_variable("COVEY_CLUSTER")) return *url;
  const bool has_home = get_variable("COVEY_HOME") || get_variable("XDG_STATE_HOME") || get_variable("HOME");
  if (!has_home || !fs::exists(home() / kJoinedClusterFile)) return "";
  return std::string(trim(read_file(home() / kJoinedClusterFile, 4 * kKiB)));
}

net::Secret cluster_secret(bool create) {
  const GroupOptions settings = discover_settings(get_variable);
  if (!settings.key.empty()) return {settings.key, settings.tls};
  const fs::path path = home() / "key";
  if (create) save_cluster_key(to_hex(random_bytes(32)));
  if (!fs::exists(path))
    fail(
        "this host has no cluster key: start `covey agent` here, run the line that the first agent prints, or set "
        "COVEY_KEY");
  return {find_cluster_key(), settings.tls};
}

ClusterClient::ClusterClient(const std::string& url, net::Secret secret)
    : url_(url_or_default(url)), secret_(std::move(secret)), store_(store::connect(url_, secret_)) {}

// Ignite accepts any client, so without this check a wrong key would only make the cluster look empty.
void ClusterClient::check_key(bool found) const {
  const auto unsealed = store::connect_unsealed(url_, secret_);
  if (!unsealed->get(Table::history, kFoundingMark)) {
    if (found) store_->swap(Table::history, kFoundingMark, {}, "1");
  } else if (!store_->get(Table::history, kFoundingMark)) {
    throw net::RefusedError(cat("the cluster at ", store::Url::parse(url_).text(),
                                " has another key; copy its first agent's key file, or set the same COVEY_KEY"));
  }
}

std::vector<Node> ClusterClient::nodes() const {
  std::vector<Node> nodes;
  for (const auto& [key, text] : store_->list(Table::live, kNodePrefix)) nodes.push_back(decode_node(text));
  return nodes;
}

std::vector<Job> ClusterClient::jobs(Table table) const {
  std::vector<Job> jobs;
  for (const auto& [key, text] : store_->list(table, kJobPrefix)) jobs.push_back(decode_job(text));
  std::ranges::sort(jobs, {}, &Job::submitted);
  return jobs;
}

std::optional<Job> ClusterClient::job(const std::string& id) const {
  // The order matters: a job enters the history before it leaves the live table, so this search cannot miss it.
  for (const Table table : {Table::live, Table::history}) {
    if (const store::Value text = store_->get(table, kJobPrefix + id)) return decode_job(*text);
  }
  return std::nullopt;
}

Job ClusterClient::find(const std::string& word) const {
  std::map<std::string, Job> by_id;
  std::optional<Job> by_name;
  for (const Table table : {Table::live, Table::history}) {
    for (const Job& job : jobs(table)) {
      if (!word.empty() && job.id.starts_with(lower(word))) by_id[job.id] = job;
      if (job.request.name == word && (!by_name || by_name->submitted <= job.submitted)) by_name = job;
    }
  }
  if (by_name) return *by_name;
  if (by_id.size() == 1) return by_id.begin()->second;
  fail(by_id.empty() ? "no job has the id or name '" : "several jobs' ids begin with '", word,
       "'; covey ps --all lists them");
}

Job ClusterClient::new_job(Request request) const {
  if (store_->list(Table::live, kJobPrefix).size() >= kMaxLiveJobs)
    fail("the cluster has ", kMaxLiveJobs, " jobs that have not ended, which is its limit");
  Job job{.id = to_hex(random_bytes(5)),
          .submitted = seconds_since_1970(),
          .request = std::move(request),
          .reason = "no agent has seen it yet"};
  encode(job);  // This throws for a job that cannot be stored, before any file is sent.
  return job;
}

store::Bundle ClusterClient::pack(const fs::path& folder, const std::vector<std::string>& excluded) const {
  store::Packer packer(*store_);
  const auto can_be_shipped = [](const fs::directory_entry& entry) {
    std::error_code no_target;
    if (is_virtual_environment(entry)) return false;
    if (entry.is_regular_file(no_target) || entry.is_directory(no_target)) return true;
    log(entry.path().string(), " is not shipped, since it ",
        entry.is_symlink() ? "is a link to no file or folder" : "is neither a file nor a folder");
    return false;
  };
  for (const std::string& name : store::list_files(folder, excluded, can_be_shipped)) packer.add(name, folder / name);
  return packer.finish();
}

std::string ClusterClient::submit(const fs::path& folder, Request request) const {
  Job job = new_job(std::move(request));
  job.request.bundle = pack(folder, job.request.excluded);
  return enqueue(job);
}

// The new job has copies of its own, so that the old one can be removed.
std::string ClusterClient::resume(const Job& earlier, const fs::path& source, const fs::path& results) const {
  Job job = new_job(earlier.request);
  job.request.bundle = pack(source, {});
  job.inherited = pack(results, {});
  job.note(job.submitted, "it continues job " + earlier.id);
  inherit_journal(*store_, earlier, job.id);
  return enqueue(job);
}

std::string ClusterClient::enqueue(const Job& job) const {
  store_->put(Table::live, kJobPrefix + job.id, encode(job));
  ring();
  return job.id;
}

void ClusterClient::change(const std::string& id, const std::function<void(Job&)>& edit) const {
  store::update(*store_, Table::live, kJobPrefix + id, [&](const store::Value& text) {
    if (!text) return text;
    Job job = decode_job(*text);
    edit(job);
    return store::Value(encode(job));
  });
  ring();
}

void ClusterClient::ring() const { store_->put(Table::live, kBell, random_bytes(8), kBellSeconds); }
store::Value ClusterClient::bell() const { return store_->get(Table::live, kBell); }

void ClusterClient::forget(const Job& job) const {
  for (const auto& [node, result] : job.results) store::remove(*store_, result.bundle);
  for (const Result& checkpoint : job.checkpoints) store::remove(*store_, checkpoint.bundle);
  if (job.keeps_folder) store::remove(*store_, job.request.bundle);
  store::remove(*store_, job.inherited);
  remove_output(*store_, job);
  remove_journals(*store_, job);
  store_->put(Table::history, kJobPrefix + job.id, {});
}

}  // namespace covey::cluster
