#include "cluster/journal_copy.h"

#include "base/text.h"
#include "cluster/folder_tree.h"
#include "record/journal.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;
using store::Table;

constexpr std::size_t kBlobBytes = 64 * kKiB;
constexpr std::size_t kMaxBlobs = kMaxJournalBytes / kBlobBytes;
constexpr const char* kEarlierJob = "earlier";  // It stands in the place of a node's id.

std::string key_of(const std::string& job, const std::string& node) { return cat("journal/", job, "/", node, "/"); }

std::vector<std::string> keys_of(const Job& job) {
  std::vector<std::string> keys = {key_of(job.id, kEarlierJob)};
  for (const std::string& node : job.nodes) keys.push_back(key_of(job.id, node));
  return keys;
}

std::string read_copy(store::Store& store, const std::string& key) {
  std::string text;
  for (std::size_t blob = 0; blob < kMaxBlobs && text.size() == blob * kBlobBytes; ++blob)
    text += store.get(Table::blobs, cat(key, blob)).value_or("");
  text.resize(text.rfind('\n') + 1);
  return text;
}

}  // namespace

JournalCopy::JournalCopy(const std::string& job, const std::string& node) : key_(key_of(job, node)) {}

void JournalCopy::notice(const fs::path& folder) {
  constexpr std::size_t kMaxFolders = 100;
  const std::scoped_lock lock(mutex_);
  if (folders_.size() < kMaxFolders) folders_.insert(folder);
}

void JournalCopy::flush(store::Store& store, bool is_last) {
  constexpr double kPauseSeconds = 2;
  if (!is_last && !next_copy_.passed()) return;
  std::error_code missing;
  if (const std::scoped_lock lock(mutex_); journal_.empty()) {
    const auto found = std::ranges::find_if(
        folders_, [&](const fs::path& folder) { return fs::exists(folder / record::Journal::kFile, missing); });
    if (found == folders_.end()) return;
    journal_ = *found / record::Journal::kFile;
  }
  const std::uintmax_t size = std::min<std::uintmax_t>(fs::file_size(journal_, missing), kMaxJournalBytes);
  std::ifstream file(journal_, std::ios::binary);
  while (!missing && copied_ < size) {
    const std::size_t blob = copied_ / kBlobBytes;
    std::string bytes(std::min<std::uintmax_t>(kBlobBytes, size - blob * kBlobBytes), '\0');
    if (!file.seekg(static_cast<std::streamoff>(blob * kBlobBytes)).read(bytes.data(), std::ssize(bytes))) break;
    store.put(Table::blobs, cat(key_, blob), bytes);
    copied_ = blob * kBlobBytes + bytes.size();
  }
  next_copy_ = Deadline(kPauseSeconds);
}

std::string journal_of(store::Store& store, const Job& job) {
  std::string journal;
  for (const std::string& key : keys_of(job)) {
    std::string copy = read_copy(store, key);
    if (!copy.empty()) journal = journal.empty() ? std::move(copy) : merged_journal(journal, copy);
  }
  return journal;
}

std::optional<record::History> history_of(store::Store& store, const Job& job) {
  const std::string journal = journal_of(store, job);
  if (journal.empty()) return std::nullopt;
  return record::History::parse(journal, "the journal of job " + job.id);
}

void inherit_journal(store::Store& store, const Job& earlier, const std::string& job) {
  const std::string journal = journal_of(store, earlier);
  for (std::size_t blob = 0; blob < kMaxBlobs && blob * kBlobBytes < journal.size(); ++blob)
    store.put(Table::blobs, cat(key_of(job, kEarlierJob), blob), journal.substr(blob * kBlobBytes, kBlobBytes));
}

void remove_journals(store::Store& store, const Job& job) {
  for (const std::string& key : keys_of(job)) {
    for (std::size_t blob = 0; blob < kMaxBlobs && store.get(Table::blobs, cat(key, blob)); ++blob)
      store.put(Table::blobs, cat(key, blob), {});
  }
}

}  // namespace covey::cluster
