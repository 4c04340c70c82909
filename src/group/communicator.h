#pragma once

#include <map>
#include <mutex>

#include "covey/group.h"
#include "group/executor.h"
#include "net/progress_engine.h"

namespace covey {

/// The implementation of a Group: it checks a call's arguments, chooses its algorithm and numbers it.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  using Prepared = std::shared_ptr<net::Operation>;

  /// `members` are ranks of the job; `context` tells this group's frames from those of others.
  Communicator(std::shared_ptr<net::ProgressEngine> engine, std::vector<int> members, std::uint64_t context, Role role,
               Algorithm algorithm);

  Prepared all_reduce(const Buffer& values, Op op);
  Prepared reduce_scatter(const Buffer& input, const Buffer& output, Op op);
  Prepared all_gather(const Buffer& input, const Buffer& output);
  Prepared broadcast(const Buffer& values, int root);
  Prepared all_to_all(const Buffer& input, const Buffer& output);
  Prepared barrier();
  Prepared send(const Buffer& values, int to, int tag);
  Prepared receive(const Buffer& values, int from, int tag);
  /// An all-gather for the step of optimizer number `optimizer`. When it is done, so is every put that any member
  /// made to this rank before its own call.
  Prepared fence(int optimizer, const Buffer& input = {}, const Buffer& output = {});

  /// The all-gather that opens each exchange of a split layer. It detects ranks that are at another layer or pass.
  Prepared roll_call(std::size_t parameter, bool backward, const Buffer& input, const Buffer& output);

  void run(const Prepared& operation) const { engine_->run(operation); }
  /// Runs a user's own barrier, or all-reduce of `values`. In an elastic job, it survives the loss of a worker.
  void run_forgiving(const Prepared& operation, const Buffer& values = {}) const;
  Work start(Prepared operation) {
    engine_->start(operation);
    return {shared_from_this(), std::move(operation)};
  }

  std::shared_ptr<Communicator> subgroup(const std::vector<int>& ranks);
  /// Numbers the optimizers of this group, alike on all members.
  int next_optimizer();

  /// Marks the group that init() made as elastic. `leave` is called when the group is closed.
  void become_elastic(std::function<void()> leave) { leave_ = std::move(leave); }
  [[nodiscard]] bool is_elastic() const { return static_cast<bool>(leave_); }
  /// Takes the place of `other`, which must not be used again.
  void follow(const Communicator& other);
  void close() const;

  [[nodiscard]] net::ProgressEngine& engine() const { return *engine_; }
  [[nodiscard]] const std::shared_ptr<net::ProgressEngine>& shared_engine() const { return engine_; }
  [[nodiscard]] std::uint64_t context() const { return context_; }
  [[nodiscard]] int rank() const { return topology_.rank; }
  [[nodiscard]] int size() const { return topology_.size(); }
  [[nodiscard]] Role role() const { return role_; }
  [[nodiscard]] const std::vector<int>& members() const { return *members_; }
  [[nodiscard]] int job_rank(int rank) const { return (*members_)[rank]; }
  [[nodiscard]] const std::string& name(int rank) const { return engine_->name(job_rank(rank)); }
  [[nodiscard]] const schedules::Topology& topology() const { return topology_; }
  [[nodiscard]] bool shares_memory_with(int rank) const {
    return topology_.islands[rank] == topology_.islands[topology_.rank];
  }

  std::optional<GroupOptions> job;  ///< Only the group that init() made has this.

 private:
  enum class Method : std::uint8_t {
    ring,
    doubling,
    two_level_ring,
    two_level_doubling,
    reduce_scatter,
    ring_gather,
    direct_gather,
    all_to_all,
    tree,
    chain,
    barrier,
    send,
    receive
  };

  [[nodiscard]] Method choose_all_reduce(std::size_t bytes) const;
  [[nodiscard]] schedules::Schedule make_schedule(Method method, int peer) const;
  Prepared prepare(net::Call call, Method method, Layout layout, int peer = 0);
  Prepared message(const Buffer& values, Method method, int peer, int tag);
  void check_rank(std::string_view what, int rank) const;

  std::shared_ptr<net::ProgressEngine> engine_;
  std::shared_ptr<const std::vector<int>> members_;
  std::uint64_t context_;
  Role role_;
  Algorithm algorithm_;
  schedules::Topology topology_;
  int islands_ = 1;
  std::function<void()> leave_;

  std::mutex mutex_;
  std::uint64_t sequence_ = 0;
  int optimizers_ = 0;
  std::map<std::pair<Method, int>, std::shared_ptr<const schedules::Schedule>> schedules_;
  std::map<std::uint64_t, std::uint64_t> uses_;  // Counts the uses of each message stream and list of ranks.
};

}  // namespace covey
