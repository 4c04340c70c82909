#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

/// Who trains in an elastic job. A *generation* is one set of members with one set of connections. A step commits only
/// if every member of its generation has voted for it, and a generation ends as soon as one member leaves it. The next
/// one is written with a compare-and-swap, so there is never more than one.
namespace covey {

/// One process. If it is started again, it is another member.
struct Member {
  std::string id;
  std::string host;
  std::string task;  ///< Its launcher's name for it.
  std::vector<std::string> addresses;
  int port = 0;  ///< It listens here for as long as it lives, so that others can probe it.

  bool operator==(const Member&) const = default;
};

/// How far training has come.
struct Progress {
  std::int64_t steps = 0;  ///< Negative while a worker has no whole state at all.
  std::int64_t rests = 0;  ///< How many times all workers have run out of batches together.

  bool operator==(const Progress&) const = default;
};

/// The record that a process keeps about itself in the store, under a lease.
struct Candidate {
  Member member;
  std::int64_t leaves = -1;  ///< It waits for a generation after this one; negative while it does not wait.
  std::int64_t holds = -1;   ///< The last generation whose state it had in full.
  Progress progress;
  bool prepared = false;   ///< It has voted for its next step, and can apply that alone.
  bool finishing = false;  ///< It has no batches left.
  std::vector<std::string> unreachable;
  std::int64_t card_for = -1;  ///< The generation for which `card`, its address, is valid.
  std::string card;
  std::set<std::string> outlived;  ///< Members who must be dead, since this process listens on their port.
};

struct Roster {
  std::int64_t generation = -1;
  std::vector<Member> members;  ///< By rank.
  int holders = 0;              ///< This many members, from rank 0 on, already have the job's state.
  Progress progress;
  /// If false, this roster only records that some members' last step counts, and another roster follows.
  bool connects = true;
  bool over = false;
  int least = 1;                     ///< The fewest workers with which the job may train.
  bool exact = true;                 ///< All members take the same steps.
  std::vector<std::string> servers;  ///< Those of the launcher's servers that answered.
  Member founder;                    ///< The job's first chief.
  std::int64_t chief_since = 0;      ///< The generation in which the present chief became rank 0.

  /// Returns a negative number if `id` is not a member.
  [[nodiscard]] int rank_of(const std::string& id) const;
};

struct Decision {
  std::optional<Roster> next;
  std::string reason;  ///< What is being waited for, if there is no next.
};

/// `live` are the candidates whose leases hold. `gone` are members who are known not to come back: no job starts again
/// from a checkpoint while one who has its state may only be slow to renew a lease.
Decision decide(const Roster& last, std::span<const Candidate> live, const std::set<std::string>& gone);

/// Whether a new generation would take in someone who waits.
bool has_newcomer(const Roster& roster, std::span<const Candidate> live);

std::string encode(const Roster& roster);
std::string encode(const Candidate& candidate);
Roster decode_roster(std::string_view text);
Candidate decode_candidate(std::string_view text);

}  // namespace covey
