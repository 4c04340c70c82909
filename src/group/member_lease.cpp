#include "group/member_lease.h"

#include "base/digest.h"
#include "base/log.h"
#include "base/parallel.h"
#include "group/probe.h"
#include "net/control.h"
#include "net/doors.h"

namespace covey {

using store::Table;

MemberLease::MemberLease(const GroupOptions& options)
    : timeout_(options.timeout),
      secret_{options.key, options.tls},
      keys_(options.job),
      store_(connect_to_store(options)),
      listeners_(net::listen_for_peers(false, {options.first_port, options.last_port})) {
  if (listeners_.empty()) fail("every port of COVEY_PORTS=", options.first_port, "-", options.last_port, " is taken");
  own_.member = {.id = to_hex(random_bytes(8)),
                 .host = options.host,
                 .task = options.task,
                 .addresses = net::announced_addresses(),
                 .port = listeners_[0].local_address().port()};
  renew();
  // The address that leads to the store is the likeliest to lead to other workers too.
  std::ranges::stable_partition(own_.member.addresses,
                                [used = store_->own_address()](const std::string& one) { return one == used; });
  thread_ = start_background_thread([this] { run(); });
}

Candidate MemberLease::own() {
  const std::scoped_lock lock(mutex_);
  return own_;
}

void MemberLease::change(const std::function<void(Candidate&)>& edit) {
  {
    const std::scoped_lock lock(mutex_);
    edit(own_);
  }
  renew();
}

void MemberLease::renew() {
  const std::scoped_lock lock(writing_);
  const Candidate candidate = own();
  const auto began = Clock::now();
  try {
    store_->put(Table::live, keys_.candidates + candidate.member.id, encode(candidate), timeout_);
    renewed_ = began;
  } catch (const store::Unavailable&) {  // NOLINT(bugprone-empty-catch): whoever needs the store says that it waits.
  }
}

bool MemberLease::lease_holds() const { return seconds_since(renewed_) < timeout_; }

void MemberLease::withdraw() {
  if (!thread_.joinable()) return;
  if (getpid() != pid_) return thread_.detach();
  {
    const std::scoped_lock lock(mutex_);
    withdraws_ = true;
  }
  withdrawn_.notify_all();
  thread_.join();
  listeners_.clear();  // Those who wait for this process find that out by a probe.
}

MemberLease::View MemberLease::look() {
  View view;
  for (const auto& [key, text] : store_->list(Table::live, keys_.all)) {
    if (key == keys_.roster) view.roster = decode_roster(view.stored_roster.emplace(text));
    if (key == keys_.servers) view.servers = split(text, ',');
    if (key.starts_with(keys_.candidates)) view.live.push_back(decode_candidate(text));
  }
  return view;
}

void MemberLease::watch(std::int64_t generation) { watched_ = generation; }

void MemberLease::run() {
  constexpr double kTickSeconds = 0.25;
  const double interval = std::min(1.0, timeout_ / 6);
  std::vector<net::Socket> probes;  // Kept for a tick, so that their packets are acknowledged.
  for (Deadline next_renewal(interval);;) {
    {
      std::unique_lock lock(mutex_);
      if (withdrawn_.wait_for(lock, Seconds(std::min(kTickSeconds, interval)), [&] { return withdraws_; })) return;
    }
    try {
      probes.clear();
      for (const net::Socket& listener : listeners_) {
        while (net::Socket probe = listener.accept()) probes.push_back(std::move(probe));
      }
      if (next_renewal.passed()) {
        next_renewal = Deadline(interval);
        renew();
      }
      look_out();
    } catch (const store::Unavailable&) {  // NOLINT(bugprone-empty-catch): training goes on without it.
    } catch (const std::exception& error) {
      log(error.what());
      std::this_thread::sleep_for(Seconds(interval));
    }
  }
}

void MemberLease::look_out() {
  const std::int64_t generation = watched_;
  const std::vector<std::string> unreachable = own().unreachable;
  if (generation < 0 && unreachable.empty()) return;
  const View view = look();
  const auto is_restored = [&](const std::string& server) {
    if (std::ranges::count(view.roster.servers, server) > 0) return false;
    Deadline& next = next_server_probes_.try_emplace(server, 0).first->second;
    if (!next.passed()) return false;
    next = Deadline(2);
    return server_answers(server, secret_);
  };
  if (generation >= 0 && (view.roster.generation != generation || has_newcomer(view.roster, view.live) ||
                          std::ranges::any_of(view.servers, is_restored)))
    due_for_ = generation;
  if (unreachable.empty()) return;
  // Only one is probed at a time, since each probe may take long enough to endanger the lease.
  const std::string& id = unreachable.front();
  const auto other = std::ranges::find(view.live, id, [](const Candidate& one) { return one.member.id; });
  const bool is_over = other == view.live.end() || probe(other->member, own().member.host) == Reach::answers;
  const std::scoped_lock lock(mutex_);
  if (std::erase(own_.unreachable, id) > 0 && !is_over) own_.unreachable.push_back(id);
}

}  // namespace covey
