#pragma once

#include "group/member_lease.h"

namespace covey {

/// One process's way from each generation of an elastic job to the next. Its waits outlast a store that is down.
class Membership {
 public:
  struct Stance {
    Progress progress;
    bool prepared = false;
    bool finishing = false;
  };

  enum class Turn : std::uint8_t {
    catch_up,  ///< To the roster's progress: the call that this worker was in counts. Its next one must agree again.
    connect,
    left_out  ///< The job is over; or it has gone on, and this worker has no batches to add.
  };

  explicit Membership(GroupOptions options);

  /// Collective, for those who start the job together: they become its first generation.
  void found(const Group& group, bool exact);
  Turn agree(const Stance& stance);
  /// Collective among the roster's members. Throws PeerError if one does not come.
  Group connect();
  /// This worker has the state of the roster's generation.
  void settle();
  /// This worker's state is about to be overwritten.
  void give_up_state();
  /// After a generation that never got to work: finds out whom this worker cannot reach.
  void test_links();

  /// Someone waits to join, a server has changed, or the job has gone on without this generation. Only rank 0 is told.
  [[nodiscard]] bool change_is_due() const { return lease_.change_is_due(); }
  /// Where the store outlives any one machine, a worker that cannot reach it is cut off, and must not commit.
  void wait_for_lease();
  /// Tells those who wait to join that there is nothing left to do.
  void end_job();
  void withdraw() { lease_.withdraw(); }

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] int rank() const { return roster_.rank_of(id_); }

 private:
  class Cards;
  class Wait;

  std::optional<Turn> follow(const Roster& roster, const Stance& stance);
  std::string propose(MemberLease::View view);
  /// Takes those who have died out of `view`, of the members for whom `is_awaited` holds.
  void drop_the_dead(MemberLease::View& view, const std::function<bool(const Candidate&)>& is_awaited);
  /// Takes those out of `view` whose port a later process has taken, and returns their ids.
  std::set<std::string> drop_the_outlived(MemberLease::View& view);
  std::set<std::string> find_gone(const MemberLease::View& view);

  GroupOptions options_;
  MemberLease lease_;
  std::string id_;
  bool store_is_replicated_;
  Roster roster_;
  std::set<std::string> dead_;
  std::set<std::string> ports_compared_;
  std::map<std::string, Deadline> next_probes_;
  std::map<std::string, Deadline> given_up_at_;
};

}  // namespace covey
