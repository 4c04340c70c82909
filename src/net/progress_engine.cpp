#include "net/progress_engine.h"

#include <algorithm>

#include "base/log.h"
#include "base/parallel.h"

namespace covey::net {
namespace {

// A peer on another core answers within the spin. One that needs this core gets it from the yields.
constexpr double kSpinSeconds = 3e-6;
constexpr double kYieldSeconds = 300e-6;
constexpr double kTickSeconds = 0.1;
constexpr double kProbeSeconds = 0.5;
// A lost peer is reported only after this delay. Calls that it had finished may still complete here, and its abort
// message, which explains more, may arrive after its connection has closed.
constexpr double kGraceSeconds = 0.5;

void announce(Control& control, bool is_mismatch, const std::string& reason) {
  control.send_to_all(Notice::abort, (is_mismatch ? "m" : "p") + reason);
}

std::vector<std::string> names_of(const PeerLinks& peers) {
  std::vector<std::string> names;
  names.reserve(peers.hosts.size());
  for (int rank = 0; rank < std::ssize(peers.hosts); ++rank) names.push_back(rank_name(rank, peers.hosts[rank]));
  return names;
}

std::vector<std::string> addresses_of(const PeerLinks& peers) {
  std::vector<std::string> addresses(peers.controls.size(), kLoopback);
  for (std::size_t rank = 0; rank < addresses.size(); ++rank) {
    if (!peers.links[rank] || peers.links[rank]->shares_memory()) continue;
    addresses[rank] = peers.controls[rank].peer_address().host();
  }
  return addresses;
}

bool grace_is_over(const std::optional<Clock::time_point>& since) {
  return since && seconds_since(*since) > kGraceSeconds;
}

}  // namespace

ProgressEngine::ProgressEngine(PeerLinks peers, Settings settings)
    : rank_(peers.rank),
      pid_(getpid()),
      settings_(std::move(settings)),
      names_(names_of(peers)),
      addresses_(addresses_of(peers)),
      islands_(std::move(peers.islands)),
      router_(rank_, peers.generation, std::move(peers.links), names_),
      control_(std::move(peers.controls), settings_.timeout),
      regions_(control_, rank_, [this](int peer) { check_for_region_wait(peer); }),
      peers_(names_.size()) {
  if (names_.size() == 1) return;
  const auto on_closed = [this](int peer) {
    const Lock lock(mutex_);
    peers_[peer].gone_at = Clock::now();
  };
  const auto on_silent = [this](int peer) {
    const Lock lock(mutex_);
    peers_[peer].gone_at = Clock::now();
    if (peers_[peer].said_goodbye) return;
    fail_all(Failure::Kind::peer, cat(names_[peer], " is frozen or cut off: ", names_[rank_],
                                      " heard no heartbeat for ", settings_.timeout, " s (COVEY_TIMEOUT)"));
  };
  control_.start({std::bind_front(&ProgressEngine::on_notice, this), on_closed, on_silent});
  progress_thread_ = start_background_thread([this] { run_progress_thread(); });
}

ProgressEngine::~ProgressEngine() { close(); }

void ProgressEngine::start(const std::shared_ptr<Operation>& operation) {
  const Lock lock(mutex_);
  begin(operation);
  pump(false);
  hand_to_progress_thread();
}

void ProgressEngine::wait(const Operation& operation) {
  Lock lock(mutex_);
  if (!operation.done && !failure_ &&
      std::ranges::count(router_.operations(), &operation, &std::shared_ptr<Operation>::get) == 0)
    throw PeerError(cat(describe(operation.call), " was begun before the workers regrouped"));
  wait_locked(lock, operation);
}

void ProgressEngine::run(const std::shared_ptr<Operation>& operation) {
  Lock lock(mutex_);
  begin(operation);
  wait_locked(lock, *operation);
}

bool ProgressEngine::is_done(const Operation& operation) {
  const Lock lock(mutex_);
  if (failure_ && !operation.done) throw_failure(describe(operation.call));
  return operation.done;
}

void ProgressEngine::with_router(const std::function<void(Router&)>& change) {
  if (is_forked_copy()) return;
  const Lock lock(mutex_);
  if (failure_) return;
  change(router_);
  hand_to_progress_thread();
}

void ProgressEngine::begin(const std::shared_ptr<Operation>& operation) {
  try {
    if (!failure_) router_.start(operation);
  } catch (const MismatchError& error) {
    fail_all(Failure::Kind::mismatch, error.what());
  } catch (const Error& error) {
    fail_all(Failure::Kind::peer, error.what());
  }
  if (failure_) throw_failure(describe(operation->call));
}

void ProgressEngine::wait_locked(Lock& lock, const Operation& operation) {
  if (operation.done) return;
  if (polling_) waker_.wake();
  control_.set_inside_call(++waiters_ > 0);
  std::exception_ptr interruption;
  const auto began = Clock::now();
  try {
    drive(lock, operation);
  } catch (...) {
    interruption = std::current_exception();
  }
  seconds_waited_ += seconds_since(began);
  meter.add_wait(Meter::call, began, [&] { return describe(operation.call); });
  control_.set_inside_call(--waiters_ > 0);
  hand_to_progress_thread();
  if (interruption) std::rethrow_exception(interruption);
  if (!operation.done) throw_failure(describe(operation.call));
}

void ProgressEngine::drive(Lock& lock, const Operation& operation) {
  std::optional<Clock::time_point> idle_since;
  Clock::time_point stalled_since;
  std::optional<std::uint64_t> stalled_at;
  double next_log = settings_.timeout;
  Deadline next_check(kTickSeconds);
  while (!operation.done && !failure_) {
    if (pump(false)) {
      idle_since.reset();
      continue;
    }
    if (!idle_since) idle_since = Clock::now();
    const double idle = seconds_since(*idle_since);
    if (idle < kSpinSeconds) continue;
    if (idle < kYieldSeconds && !router_.moves_bulk()) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    } else if (!pump(true)) {
      sleep(lock, true, kTickSeconds);
    }
    if (!next_check.passed()) continue;
    check_interrupt(lock);
    next_check = Deadline(kTickSeconds);
    if (std::exchange(stalled_at, router_.transfers_finished()) != router_.transfers_finished())
      stalled_since = Clock::now();
    if (const double stalled = seconds_since(stalled_since); stalled > next_log && !failure_ && !operation.done) {
      log_stall(operation, stalled);
      next_log *= 2;
    }
  }
}

void ProgressEngine::run_progress_thread() {
  Lock lock(mutex_);
  while (true) {
    work_for_thread_.wait(lock, [&] { return failure_ || (waiters_ == 0 && router_.has_work()); });
    if (failure_) return;
    const bool drain = !router_.operations().empty();
    if (pump(false) || (drain && pump(true))) {
      lock.unlock();  // Lets a caller in between two frames.
      lock.lock();
    } else {
      sleep(lock, drain, drain ? kTickSeconds : settings_.timeout);
    }
  }
}

bool ProgressEngine::pump(bool drain) {
  try {
    if (failure_ || !router_.pump(drain)) return false;
    if (polling_) waker_.wake();
    next_probe_ = Deadline(kProbeSeconds);
  } catch (const MismatchError& error) {
    fail_all(Failure::Kind::mismatch, error.what());
  } catch (const std::exception& error) {
    fail_all(Failure::Kind::peer, error.what());
  }
  return true;
}

// Call this only after a pump that moved nothing, under the same hold of the lock.
void ProgressEngine::sleep(Lock& lock, bool drain, double seconds) {
  check_peers();
  if (failure_) return;
  if (polling_) {
    poll_ended_.wait_for(lock, Seconds(kTickSeconds));
    return;
  }
  if (next_probe_.passed()) {
    router_.probe();
    next_probe_ = Deadline(kProbeSeconds);
  }
  if (router_.arm(drain, entries_)) {
    entries_.push_back(waker_.entry());
    polling_ = true;
    lock.unlock();
    poll_for(entries_, seconds);
    lock.lock();
    polling_ = false;
    if (entries_.back().revents != 0) waker_.reset();
    poll_ended_.notify_all();
  }
  router_.disarm(entries_);
}

void ProgressEngine::hand_to_progress_thread() {
  if (polling_) {
    waker_.wake();
  } else if (waiters_ == 0 && router_.has_work()) {
    work_for_thread_.notify_one();
  }
}

void ProgressEngine::check_peers() {
  for (int rank = 0; rank < std::ssize(peers_) && !router_.operations().empty(); ++rank) {
    if (rank == rank_) continue;
    PeerState& peer = peers_[rank];
    const Link& link = *router_.link(rank);
    const bool stranded = router_.waits_for(rank) && link.ended();
    if (stranded && !peer.stranded_at) peer.stranded_at = Clock::now();
    std::string what;
    if (stranded && peer.said_goodbye) {
      what = " has left the job";
    } else if (peer.gone_at && !peer.said_goodbye && (stranded || grace_is_over(peer.gone_at))) {
      what = " has died, or its connection was reset";
    } else if (grace_is_over(peer.stranded_at)) {
      what = cat(" is out of reach: its connection to ", names_[rank_], " was reset");
    } else if (next_probe_.passed() && link.seconds_unanswered() > settings_.timeout) {
      what = cat(" is out of reach: its connection to ", names_[rank_], " drops all data");
    }
    if (!what.empty()) return fail_all(Failure::Kind::peer, names_[rank] + what);
  }
}

void ProgressEngine::check_interrupt(Lock& lock) {
  if (!settings_.interrupt) return;
  lock.unlock();
  try {
    settings_.interrupt();
  } catch (...) {
    abort("interrupted");
    lock.lock();
    throw;
  }
  lock.lock();
}

void ProgressEngine::check_for_region_wait(int peer) {
  Lock lock(mutex_);
  check_interrupt(lock);
  if (peers_[peer].gone_at) fail_all(Failure::Kind::peer, names_[peer] + " has died or left the job");
  if (failure_) throw_failure("a read of another rank's state");
}

void ProgressEngine::log_stall(const Operation& operation, double seconds) {
  std::vector<std::string> elsewhere;
  std::vector<std::string> awaited;
  for (const int member : operation.members()) {
    if (member == rank_) continue;
    if (!control_.inside_call(member)) elsewhere.push_back(names_[member]);
    if (router_.waits_for(member)) awaited.push_back(names_[member]);
  }
  log(names_[rank_], " has waited ", static_cast<int>(seconds), " s in ", describe(operation.call), " for ",
      join(elsewhere.empty() ? awaited : elsewhere),
      elsewhere.empty() ? ": alive, and waiting too" : ": alive, and busy with something else");
}

void ProgressEngine::on_notice(int peer, Notice notice, std::string_view payload, Fd descriptor) {
  if (notice == Notice::note) return deliver_note(payload);
  if (notice != Notice::goodbye && notice != Notice::abort) {
    return regions_.on_notice(peer, notice, payload, std::move(descriptor));
  }
  const Lock lock(mutex_);
  if (notice == Notice::goodbye) {
    peers_[peer].said_goodbye = true;
  } else {
    const auto kind = payload.starts_with('m') ? Failure::Kind::mismatch : Failure::Kind::peer;
    // Frames that arrived before the abort still count.
    while (!router_.operations().empty() && !failure_ && pump(false)) continue;
    fail_all(kind, std::string(payload.substr(payload.empty() ? 0 : 1)), false);
    peers_[peer].gone_at = Clock::now();
  }
}

void ProgressEngine::send_note(std::string_view note) {
  if (note.size() > kMaxNoticeBytes) return;
  rank_ == 0 ? deliver_note(note) : control_.send(0, Notice::note, note);
}

void ProgressEngine::deliver_note(std::string_view note) {
  const Lock lock(mutex_);
  if (note_reader_) note_reader_->hear(note);
}

void ProgressEngine::read_notes(std::shared_ptr<NoteReader> reader) {
  const Lock lock(mutex_);
  note_reader_.swap(reader);
}

Traffic ProgressEngine::take_traffic() {
  const Lock lock(mutex_);
  for (int peer = 0; peer < std::ssize(names_); ++peer)
    meter.add_bytes(names_[rank_], names_[peer], router_.take_bytes_sent(peer));
  return meter.take_traffic();
}

void ProgressEngine::abort(const std::string& reason) {
  const Lock lock(mutex_);
  fail_all(Failure::Kind::local, cat(names_[rank_], " gave up: ", reason));
}

void ProgressEngine::check(std::string_view during) {
  const Lock lock(mutex_);
  if (failure_) throw_failure(during);
}

void ProgressEngine::fail_through_peer(const std::string& reason) {
  const Lock lock(mutex_);
  fail_all(Failure::Kind::peer, reason);
}

void ProgressEngine::heed_interrupt() {
  Lock lock(mutex_);
  check_interrupt(lock);
}

void ProgressEngine::fail_all(Failure::Kind kind, const std::string& reason, bool tell_peers) {
  if (failure_) return;
  failure_ = {kind, reason};
  if (kind == Failure::Kind::peer && settings_.on_peer_failure) settings_.on_peer_failure();
  router_.clear();
  if (tell_peers) announce(control_, kind == Failure::Kind::mismatch, reason);
  waker_.wake();
  poll_ended_.notify_all();
  work_for_thread_.notify_one();
}

void ProgressEngine::throw_failure(std::string_view during) const {
  const Failure failure = failure_.value_or(Failure{});
  const std::string message = cat(during, " failed on ", names_[rank_], ": ", failure.reason);
  if (failure.kind == Failure::Kind::mismatch) throw MismatchError(message);
  if (failure.kind == Failure::Kind::peer) throw PeerError(message);
  throw Error(message);
}

void ProgressEngine::close() {
  Lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  const bool orderly = !failure_;
  using Ending = Extension::Ending;
  const Ending ending = !failure_                                ? Ending::orderly
                        : failure_->kind == Failure::Kind::local ? Ending::own_fault
                                                                 : Ending::peer_fault;
  // A peer that has yet to hear of the failure from the rank that found it would take this one for dead.
  if (failure_) announce(control_, failure_->kind == Failure::Kind::mismatch, failure_->reason);
  fail_all(Failure::Kind::local, "the group is closed", false);
  if (orderly) control_.send_to_all(Notice::goodbye);
  router_.finish_writing();
  lock.unlock();
  if (progress_thread_.joinable()) progress_thread_.join();
  if (extension) extension->close(ending);
  for (int peer = 0; orderly && peer < std::ssize(peers_); ++peer) {
    for (double pause = 1e-4; peer != rank_; pause = std::min(2 * pause, 0.02)) {
      lock.lock();
      const bool listening = !peers_[peer].gone_at && !peers_[peer].said_goodbye;
      const bool in_flight = router_.link(peer)->in_flight();
      lock.unlock();
      if (!listening || (!in_flight && !regions_.may_be_read_by(peer))) break;
      std::this_thread::sleep_for(Seconds(pause));
    }
  }
  control_.stop();
  if (note_reader_) note_reader_->settle(orderly ? "" : failure(), ending == Ending::peer_fault);
}

bool ProgressEngine::usable() {
  const Lock lock(mutex_);
  return !failure_;
}

std::string ProgressEngine::failure() {
  const Lock lock(mutex_);
  return failure_.value_or(Failure{}).reason;
}

double ProgressEngine::seconds_waited() {
  const Lock lock(mutex_);
  return seconds_waited_;
}

bool ProgressEngine::is_forked_copy() const { return getpid() != pid_; }

}  // namespace covey::net
