#pragma once

#include "group/member_lease.h"

namespace covey {

/// Takes one process from each generation of an elastic job to the next. It keeps waiting while the store is down.
class Membership {
 public:
  struct Stance {
    Progress progress;
    bool prepared = false;
    bool finishing = false;
  };

  enum class Turn : std::uint8_t {
    catch_up,  ///< Advance to the roster's progress, since the interrupted call counts. The next call must agree again.
    connect,
    left_out  ///< The job is over; or it has gone on, and this worker has no batches to add.
  };

  explicit Membership(GroupOptions options);

  /// Collective: makes the workers that start the job together its first generation.
  void found(const Group& group, bool exact);
  /// Waits until the next roster is decided, and returns what this worker must do about it.
  Turn agree(const Stance& stance);
  /// Collective among the roster's members. Throws PeerError if one does not come.
  Group connect();
  /// Records that this worker has the state of the roster's generation.
  void settle();
  /// Records that this worker's state is about to be overwritten, so that nobody relies on it.
  void give_up_state();
  /// Finds out which members this worker cannot reach. Call it after a generation that never began to train.
  void test_links();

  /// Someone waits to join, a server has changed, or the job has gone on without this generation. Only rank 0 is told.
  [[nodiscard]] bool change_is_due() const { return lease_.change_is_due(); }
  /// Waits until this worker's lease holds. A worker that is cut off from a replicated store must not commit a step.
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
  /// Removes dead members from `view`, checking only those for whom `is_awaited` holds.
  void drop_the_dead(MemberLease::View& view, const std::function<bool(const Candidate&)>& is_awaited);
  /// Removes members whose port a later process has taken from `view`, and returns their ids.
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
