#include "group/roster.h"

#include <algorithm>

#include "store/record.h"

namespace covey {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Member, id, host, task, addresses, port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Progress, steps, rests)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Candidate, member, leaves, holds, progress, prepared, finishing,
                                                unreachable, card_for, card, outlived)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Roster, generation, members, holders, progress, connects, over, least,
                                                exact, servers, founder, chief_since)

namespace {

using Team = std::vector<const Candidate*>;

std::ptrdiff_t conflicts(const Candidate& one, const Team& team) {
  return std::ranges::count_if(team, [&](const Candidate* other) {
    return std::ranges::count(one.unreachable, other->member.id) +
               std::ranges::count(other->unreachable, one.member.id) >
           0;
  });
}

// Drops whoever cannot reach the most others, the higher rank first, until all can reach all.
void keep_connected(Team& team) {
  while (!team.empty()) {
    const auto worst = std::max_element(team.rbegin(), team.rend(), [&](const Candidate* left, const Candidate* right) {
      return conflicts(*left, team) < conflicts(*right, team);
    });
    if (conflicts(**worst, team) == 0) return;
    team.erase(std::next(worst).base());
  }
}

// A step that every survivor has voted for may have been committed by one who is lost, so it counts.
Progress furthest(const Team& holders, bool exact) {
  Progress most = holders.front()->progress;
  for (const Candidate* holder : holders) {
    if (exact) most.steps = std::max(most.steps, holder->progress.steps);
    most.rests = std::max(most.rests, holder->progress.rests);
  }
  const auto has_voted = [&](const Candidate* holder) { return holder->prepared && holder->progress == most; };
  if (exact && std::ranges::all_of(holders, has_voted)) ++most.steps;
  return most;
}

Roster after(const Roster& last, const Team& team, std::size_t holders, Progress progress, bool connects) {
  Roster next = last;
  ++next.generation;
  next.members.clear();
  for (const Candidate* candidate : team) next.members.push_back(candidate->member);
  if (next.rank_of(last.members.empty() ? "" : last.members[0].id) != 0) next.chief_since = next.generation;
  next.holders = static_cast<int>(holders);
  next.progress = progress;
  next.connects = connects;
  return next;
}

}  // namespace

int Roster::rank_of(const std::string& id) const {
  const auto found = std::ranges::find(members, id, &Member::id);
  return found == members.end() ? -1 : static_cast<int>(found - members.begin());
}

Decision decide(const Roster& last, std::span<const Candidate> live, const std::set<std::string>& gone) {
  Team team;
  Team others;
  std::vector<std::string> awaited;
  std::vector<std::string> missing;
  for (int rank = 0; rank < std::ssize(last.members); ++rank) {
    const Member& member = last.members[rank];
    const auto found = std::ranges::find(live, member.id, [](const Candidate& one) { return one.member.id; });
    if (found == live.end()) {
      if (!gone.contains(member.id)) missing.push_back(member.host);
    } else if (found->leaves < last.generation) {
      awaited.push_back(cat("rank ", rank, " (", member.host, ")"));
    } else {
      (rank < last.holders || found->holds == last.generation ? team : others).push_back(&*found);
    }
  }
  if (!awaited.empty()) return {.reason = cat(join(awaited), " to reach its next step")};
  for (const Candidate& candidate : live) {
    if (candidate.leaves >= 0 && !candidate.finishing && last.rank_of(candidate.member.id) < 0)
      others.push_back(&candidate);
  }

  if (team.empty()) {
    if (!missing.empty()) return {.reason = cat("news of the workers on ", join(missing))};
    const auto best = std::ranges::max_element(others, {}, [](const Candidate* one) { return one->progress.steps; });
    if (best == others.end() || (*best)->progress.steps < 0)
      return {.reason = "a worker that has the complete training state"};
    team.push_back(*best);
    others.erase(best);
  }
  const Progress progress = furthest(team, last.exact);
  const auto is_behind = [&](const Candidate* holder) {
    return holder->progress.rests < progress.rests || (last.exact && holder->progress.steps < progress.steps);
  };
  if (std::ranges::any_of(team, is_behind)) return {after(last, team, team.size(), progress, false)};

  keep_connected(team);
  const std::size_t holders = team.size();
  if (std::ranges::all_of(team, &Candidate::finishing)) return {after(last, team, holders, progress, true)};
  for (const Candidate* other : others) {
    if (conflicts(*other, team) == 0) team.push_back(other);
  }
  if (std::ssize(team) < last.least)
    return {.reason = cat("more workers: the job needs ", last.least, " and has ", team.size())};
  return {after(last, team, holders, progress, true)};
}

bool has_newcomer(const Roster& roster, std::span<const Candidate> live) {
  Team members;
  for (const Candidate& candidate : live) {
    if (roster.rank_of(candidate.member.id) >= 0) members.push_back(&candidate);
  }
  return std::ranges::any_of(live, [&](const Candidate& candidate) {
    return candidate.leaves >= 0 && !candidate.finishing && roster.rank_of(candidate.member.id) < 0 &&
           conflicts(candidate, members) == 0;
  });
}

std::string encode(const Roster& roster) { return store::to_record(roster); }
std::string encode(const Candidate& candidate) { return store::to_record(candidate); }
Roster decode_roster(std::string_view text) { return store::from_record<Roster>(text); }
Candidate decode_candidate(std::string_view text) { return store::from_record<Candidate>(text); }

}  // namespace covey
