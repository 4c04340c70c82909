#pragma once

#include <mutex>
#include <set>

#include "cluster/records.h"
#include "record/history.h"

/// Each node on which a chief runs copies its journal to the store as it grows, in numbered blobs of one size.
namespace covey::cluster {

/// Of one node's journal, the store keeps only this much.
constexpr std::size_t kMaxJournalBytes = 256 * kMiB;

class JournalCopy {
 public:
  JournalCopy(const std::string& job, const std::string& node);

  /// Notes a folder in which a task has written. Any thread may call it.
  void notice(const std::filesystem::path& folder);
  /// Unless `is_last`, it does nothing if the last copy was a moment ago.
  void flush(store::Store& store, bool is_last);

 private:
  std::string key_;
  std::mutex mutex_;
  std::set<std::filesystem::path> folders_;
  std::filesystem::path journal_;
  std::uintmax_t copied_ = 0;
  Deadline next_copy_{0};
};

/// Returns the journal of all the job's chiefs, or an empty string if it has recorded nothing.
std::string journal_of(store::Store& store, const Job& job);
std::optional<record::History> history_of(store::Store& store, const Job& job);
/// Gives a new job the journal of the one that it continues.
void inherit_journal(store::Store& store, const Job& earlier, const std::string& job);
void remove_journals(store::Store& store, const Job& job);

}  // namespace covey::cluster
