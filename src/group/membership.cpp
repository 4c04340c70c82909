#include "group/membership.h"

#include "base/digest.h"
#include "base/fault_point.h"
#include "base/log.h"
#include "base/termination.h"
#include "group/init.h"
#include "group/on_rank.h"
#include "group/probe.h"
#include "store/url.h"

namespace covey {

using store::Table;

// Polls quickly at first, and says now and then what it waits for.
class Membership::Wait {
 public:
  explicit Wait(const GroupOptions& options) : options_(options) {}

  void pause(const std::string& reason) {
    if (options_.interrupt) options_.interrupt();
    if (next_log_.passed()) {
      if (sigterm_received()) fail("stopped on request while waiting for ", reason);
      if (std::exchange(said_, reason) != reason || next_repeat_.passed()) {
        log("the worker on ", options_.host, " waits for ", reason);
        next_repeat_ = Deadline(60);
      }
      next_log_ = Deadline(2);
    }
    std::this_thread::sleep_for(Seconds(std::clamp(seconds_since(began_) / 10, 0.005, 0.25)));
  }

 private:
  const GroupOptions& options_;
  Clock::time_point began_ = Clock::now();
  Deadline next_log_{2};
  Deadline next_repeat_{0};
  std::string said_;
};

class Membership::Cards final : public Rendezvous {
 public:
  explicit Cards(Membership& membership) : self_(membership), generation_(membership.roster_.generation) {}

  std::string key() override { return self_.options_.key; }

  std::vector<Card> exchange(const std::string& card) override {
    self_.lease_.change([&](Candidate& own) {
      own.card = to_hex(card);
      own.card_for = generation_;
    });
    fault_point(FaultPoint::join_dialling);
    std::vector<Card> cards(self_.roster_.members.size());
    for (Wait wait(self_.options_);;) {
      try {
        const std::string missing = collect(cards, [](const Candidate&) { return false; });
        if (missing.empty()) return cards;
        collect(cards, [&](const Candidate& one) { return one.card_for != generation_; });
        wait.pause("the worker on " + missing);
      } catch (const store::Unavailable& error) {
        wait.pause(cat("the store: ", error.what()));
      }
    }
  }

  /// Returns the host of one whose card is still missing. Throws once this generation has failed.
  std::string collect(std::vector<Card>& cards, const std::function<bool(const Candidate&)>& is_awaited) {
    MemberLease::View view = self_.lease_.look();
    self_.drop_the_dead(view, is_awaited);
    std::string missing;
    for (std::size_t rank = 0; const Member& member : self_.roster_.members) {
      const auto found = std::ranges::find(view.live, member.id, [](const Candidate& one) { return one.member.id; });
      if (view.roster.generation != generation_ || found == view.live.end() || found->leaves >= generation_)
        throw PeerError(cat("the worker on ", member.host, " was lost while the workers regrouped"));
      if (found->card_for != generation_) missing = member.host;
      cards.at(rank++) = {from_hex(found->card).value_or(""),
                          member.addresses.empty() ? net::kLoopback : member.addresses.front()};
    }
    return missing;
  }

  /// A worker that dies while the others connect would otherwise cost them a whole timeout.
  void check_all_live() {
    if (!next_check_.passed()) return;
    std::vector<Card> cards(self_.roster_.members.size());
    try {
      collect(cards, [](const Candidate&) { return true; });
    } catch (const store::Unavailable&) {  // NOLINT(bugprone-empty-catch): connecting does not need it.
    }
    next_check_ = Deadline(0.3);
  }

 private:
  Membership& self_;
  std::int64_t generation_;
  Deadline next_check_{0.3};
};

Membership::Membership(GroupOptions options)
    : options_(std::move(options)),
      lease_(options_),
      id_(lease_.own().member.id),
      store_is_replicated_(store::Url::parse(options_.store).is_ignite) {}

void Membership::found(const Group& group, bool exact) {
  roster_ = {.generation = 0,
             .holders = group.size(),
             .least = options_.min_workers,
             .exact = exact,
             .servers = options_.servers};
  for (int rank = 0; rank < group.size(); ++rank)
    roster_.members.push_back(decode_candidate(on_rank(group, rank, [&] { return encode(lease_.own()); })).member);
  roster_.founder = roster_.members[0];
  on_rank(group, 0, [&] {
    for (Wait wait(options_);;) {
      try {
        if (lease_.store().swap(Table::live, lease_.keys().roster, {}, encode(roster_))) return "";
        fail("this job has been training already, so its workers must join it: set COVEY_JOINS=1");
      } catch (const store::Unavailable& error) {
        wait.pause(cat("the store: ", error.what()));
      }
    }
  });
  settle();
}

Membership::Turn Membership::agree(const Stance& stance) {
  lease_.watch(-1);
  lease_.change([&](Candidate& own) {
    own.leaves = roster_.generation;
    own.progress = stance.progress;
    own.prepared = stance.prepared;
    own.finishing = stance.finishing;
  });
  // A newcomer knows of no generation yet, and so announces itself in follow().
  if (roster_.generation >= 0) fault_point(FaultPoint::join_announced);
  given_up_at_.clear();
  for (Wait wait(options_);;) {
    try {
      MemberLease::View view = lease_.look();
      if (view.roster.over && view.roster.rank_of(id_) < 0) return Turn::left_out;
      if (view.roster.generation < roster_.generation) {
        // The store has lost its records, and any worker's last roster will do to begin again.
        lease_.store().swap(Table::live, lease_.keys().roster, view.stored_roster, encode(roster_));
      } else if (view.roster.generation > roster_.generation) {
        if (const auto turn = follow(view.roster, stance)) return *turn;
      } else if (const std::string reason = propose(std::move(view)); !reason.empty()) {
        wait.pause(reason);
      }
    } catch (const store::Unavailable& error) {
      given_up_at_.clear();
      wait.pause(cat("the store: ", error.what()));
    }
  }
}

std::optional<Membership::Turn> Membership::follow(const Roster& roster, const Stance& stance) {
  roster_ = roster;
  if (rank() < 0 && stance.finishing) return Turn::left_out;
  if (rank() >= 0 && roster.connects) {
    fault_point(FaultPoint::join_listed);
    return Turn::connect;
  }
  if (rank() >= 0 && (stance.progress.rests < roster.progress.rests ||
                      (roster.exact && stance.progress.steps < roster.progress.steps)))
    return Turn::catch_up;
  lease_.change([&](Candidate& own) {
    own.leaves = roster.generation;
    own.prepared = false;  // The step that it voted for has been settled without it.
  });
  fault_point(FaultPoint::join_announced);
  return std::nullopt;
}

// Returns what it must wait for, or nothing if there may be a new roster.
std::string Membership::propose(MemberLease::View view) {
  if (view.roster.generation < 0) return "the job's first workers to begin";
  std::set<std::string> gone = drop_the_outlived(view);
  drop_the_dead(view, [&](const Candidate& one) { return one.leaves < view.roster.generation; });
  gone.merge(find_gone(view));
  Decision decision = decide(view.roster, view.live, gone);
  if (!decision.next) {
    if (lease_.own().progress.steps < 0 &&
        std::ranges::none_of(view.live, [](const Candidate& one) { return one.progress.steps >= 0; }))
      throw PeerError("every worker that had the job's state is gone; start it again, to resume from its checkpoint");
    return decision.reason;
  }
  Roster& next = *decision.next;
  if (!view.servers.empty()) next.servers = view.servers;
  std::erase_if(next.servers,
                [&](const std::string& server) { return !server_answers(server, {options_.key, options_.tls}); });
  lease_.store().swap(Table::live, lease_.keys().roster, view.stored_roster, encode(next));
  return "";
}

void Membership::drop_the_dead(MemberLease::View& view, const std::function<bool(const Candidate&)>& is_awaited) {
  for (const Candidate& candidate : view.live) {
    const std::string& id = candidate.member.id;
    if (id == id_ || view.roster.rank_of(id) < 0 || !is_awaited(candidate)) continue;
    Deadline& next = next_probes_.try_emplace(id, 0).first->second;
    if (!next.passed()) continue;
    const Reach reach = probe(candidate.member, options_.host);
    // A silent host makes each probe slow, but it may yet come back from a restart and refuse.
    next = Deadline(reach == Reach::silent ? std::min(options_.timeout, 10.0) : 0.2);
    if (reach != Reach::refuses) continue;
    // If the worker is only behind a firewall, its next renewal brings the record back.
    lease_.store().put(Table::live, lease_.keys().candidates + id, {});
    dead_.insert(id);
  }
  std::erase_if(view.live, [&](const Candidate& one) { return dead_.erase(one.member.id) > 0; });
}

// Under COVEY_PORTS a replacement gets the very port that the dead worker had, and would answer probes in its name.
std::set<std::string> Membership::drop_the_outlived(MemberLease::View& view) {
  const Member own = lease_.own().member;
  std::vector<Member> known = view.roster.members;
  std::set<std::string> outlived;
  for (const Candidate& candidate : view.live) {
    known.push_back(candidate.member);
    outlived.insert(candidate.outlived.begin(), candidate.outlived.end());
  }
  for (const Member& member : known) {
    if (!ports_compared_.insert(member.id).second || !has_taken_port_of(member, own)) continue;
    outlived.insert(member.id);
    lease_.change([&](Candidate& candidate) { candidate.outlived.insert(member.id); });
    lease_.store().put(Table::live, lease_.keys().candidates + member.id, {});
  }
  std::erase_if(view.live, [&](const Candidate& one) { return outlived.contains(one.member.id); });
  return outlived;
}

// Finds the members that will not come back. Only a worker that would otherwise restart the job needs to know.
std::set<std::string> Membership::find_gone(const MemberLease::View& view) {
  constexpr double kExtraSeconds = 5;
  std::set<std::string> gone;
  if (const int own = view.roster.rank_of(id_); own >= 0 && own < view.roster.holders) return gone;
  for (const Member& member : view.roster.members) {
    if (std::ranges::count(view.live, member.id, [](const Candidate& one) { return one.member.id; }) > 0) continue;
    const auto [entry, is_new] = given_up_at_.try_emplace(member.id, options_.timeout + kExtraSeconds);
    if (is_new && probe(member, options_.host) == Reach::refuses) entry->second = Deadline(0);
    if (entry->second.passed()) gone.insert(member.id);
  }
  return gone;
}

Group Membership::connect() {
  const auto cards = std::make_shared<Cards>(*this);
  GroupOptions options = options_;
  options.rank = rank();
  options.size = static_cast<int>(roster_.members.size());
  options.start_timeout = options.timeout;
  options.servers = roster_.servers;
  options.rendezvous = cards;
  try {
    return connect_generation(options, static_cast<std::uint32_t>(roster_.generation), [&] {
      if (options_.interrupt) options_.interrupt();
      cards->check_all_live();
    });
  } catch (const net::ConnectionError& error) {
    throw PeerError(error.what());
  }
}

void Membership::settle() {
  next_probes_.clear();
  lease_.change([&](Candidate& own) {
    own.holds = roster_.generation;
    own.leaves = -1;
    own.progress.steps = std::max<std::int64_t>(0, own.progress.steps);
  });
  if (rank() == 0) lease_.watch(roster_.generation);
}

void Membership::give_up_state() {
  lease_.change([](Candidate& own) { own.progress.steps = -1; });
}

void Membership::test_links() {
  std::vector<std::string> unreachable = lease_.own().unreachable;
  for (const Member& member : roster_.members) {
    if (member.id != id_ && std::ranges::count(unreachable, member.id) == 0 &&
        probe(member, options_.host) != Reach::answers)
      unreachable.push_back(member.id);
  }
  lease_.change([&](Candidate& own) { own.unreachable = unreachable; });
}

void Membership::wait_for_lease() {
  if (!store_is_replicated_ || lease_.lease_holds()) return;
  for (Wait wait(options_); !lease_.lease_holds();) wait.pause("its connection to Ignite to come back");
  try {
    if (lease_.look().roster.generation == roster_.generation) return;
  } catch (const store::Unavailable&) {  // NOLINT(bugprone-empty-catch): then it cannot be sure of its place either.
  }
  throw PeerError(cat("the worker on ", options_.host, " was cut off from the store"));
}

void Membership::end_job() {
  try {
    store::update(lease_.store(), Table::live, lease_.keys().roster, [&](const store::Value& stored) {
      if (!stored) return stored;
      Roster roster = decode_roster(*stored);
      roster.over = roster.over || roster.rank_of(id_) >= 0;
      return store::Value(encode(roster));
    });
  } catch (const store::Unavailable&) {  // NOLINT(bugprone-empty-catch): the launcher ends those who wait.
  }
}

}  // namespace covey
