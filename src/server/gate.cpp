#include "server/gate.h"

#include "base/bytes.h"

namespace covey::server {
namespace {

// Bounded staleness, and a warm start in which the first seat trains alone.
class PacedGate final : public Gate {
 public:
  using Gate::Gate;

 private:
  [[nodiscard]] std::optional<std::int64_t> slowest_but(const Seat& one) const {
    std::optional<std::int64_t> least;
    for (const Seat& seat : seats_) {
      if (seat.active && &seat != &one) least = std::min(least.value_or(seat.steps), seat.steps);
    }
    return least;
  }

  void note(Seat& seat, Signal signal, std::int64_t number) override {
    if (signal == Signal::done) seat.steps += std::clamp<std::int64_t>(number, 0, std::numeric_limits<int>::max());
    if (signal == Signal::restart) seat.steps = 0;
    // A seat that returns skips ahead to the slowest, so that the others need not wait for it to catch up.
    if (!seat.active && (signal == Signal::back || signal == Signal::arrive))
      seat.steps = std::max(seat.steps, slowest_but(seat).value_or(0));
  }

  void judge(double /*now*/) override {
    warm_ = warm_ || seats_[0].steps >= waiting_.warm_start || !seats_[0].active;
    for (const Seat& seat : seats_) {
      if (seat.request != Signal::arrive || (!warm_ && index_of(seat) > 0)) continue;
      if (waiting_.staleness == 0 || seat.steps - slowest_but(seat).value_or(seat.steps) < waiting_.staleness)
        answer(seat, {});
    }
  }

  bool warm_ = false;
};

// Rounds that wait for all but the backups. Work from an earlier round is late.
class RoundsGate final : public Gate {
 public:
  using Gate::Gate;

 private:
  void note(Seat& /*seat*/, Signal signal, std::int64_t number) override {
    // One member's answers show that every chunk has been updated.
    if (signal != Signal::done || number != round_ - 1) return;
    for (Seat& seat : seats_) seat.member = false;
  }

  void judge(double /*now*/) override {
    if (std::ranges::any_of(seats_, &Seat::member)) return;
    std::int64_t missing = 0;
    for (const Seat& seat : seats_) {
      if (seat.request == Signal::arrive && !has_arrived(seat)) answer(seat, {.outcome = Verdict::Outcome::late});
      missing += seat.active && !has_arrived(seat) ? 1 : 0;
    }
    if (missing <= waiting_.backups && close_round() > 0) ++round_;
  }
};

}  // namespace

std::string encode_seats(std::span<const int> seats) { return std::string(as_text(std::as_bytes(seats))); }

std::vector<int> decode_seats(std::string_view bytes) {
  std::vector<int> seats;
  for (Reader reader(bytes); !reader.rest().empty();) {
    const int seat = reader.get<int>();
    if (seat <= (seats.empty() ? -1 : seats.back()) || seat >= Spec::kMaxSeats) fail("an invalid list of seats");
    seats.push_back(seat);
  }
  return seats;
}

Message Verdict::encode() const {
  return Message{{.form = static_cast<std::uint8_t>(outcome), .number = round, .weight = epsilon}}.with_text(
      encode_seats(members));
}

Verdict Verdict::decode(const Message& message) {
  return {.outcome = static_cast<Outcome>(message.head.form),
          .round = message.head.number,
          .epsilon = message.head.weight,
          .members = decode_seats(message.text())};
}

std::unique_ptr<Gate> Gate::make(const Spec& spec, std::shared_ptr<Accountant> accountant,
                                 std::function<void()> on_empty_round) {
  if (spec.waiting.kind == Waiting::Kind::paced) return std::make_unique<PacedGate>(spec);
  if (spec.waiting.kind == Waiting::Kind::rounds) return std::make_unique<RoundsGate>(spec);
  return make_sampling_gate(spec, std::move(accountant), std::move(on_empty_round));
}

void Gate::on(int index, Signal signal, std::int64_t number, double now) {
  if (index >= std::ssize(seats_)) seats_.resize(index + 1, {.active = false});
  Seat& seat = seats_[index];
  note(seat, signal, number);
  seat.present = true;
  if (signal == Signal::done) return;
  seat.away_since = signal == Signal::away ? std::optional(now) : std::nullopt;
  if (signal == Signal::away) return;
  seat.active = signal != Signal::rest && signal != Signal::finish && signal != Signal::leave;
  if (signal == Signal::leave) seat = {.active = false, .gone = true, .present = true};
  if (signal == Signal::back || signal == Signal::rest || signal == Signal::leave) return;
  seat.request = signal;
  seat.number = number;
  seat.asked_at = now;
}

std::vector<Verdict> Gate::decide(double now) {
  // A collective call that all are about to make ends by itself. If one lasts while another seat waits here, the two
  // may be waiting for each other, so the gate stops waiting for the seat that is away.
  constexpr double kPatienceSeconds = 0.5;
  const bool blocked = std::ranges::any_of(
      seats_, [&](const Seat& seat) { return seat.request && now - seat.asked_at >= kPatienceSeconds; });
  for (Seat& seat : seats_) {
    if (blocked && seat.away_since && now - *seat.away_since >= kPatienceSeconds) seat.active = false;
    if (seat.request == Signal::restart) answer(seat, {});
  }
  judge(now);
  return std::exchange(verdicts_, {});
}

void Gate::answer(const Seat& seat, Verdict verdict) {
  verdict.seat = index_of(seat);
  verdict.round = round_;
  seats_[verdict.seat].request.reset();
  verdicts_.push_back(std::move(verdict));
}

std::size_t Gate::close_round(double epsilon) {
  std::vector<int> members;
  for (Seat& seat : seats_) {
    seat.member = has_arrived(seat);
    if (seat.member) members.push_back(index_of(seat));
  }
  for (const int member : members) answer(seats_[member], {.epsilon = epsilon, .members = members});
  return members.size();
}

std::vector<int> Gate::awaited() const {
  std::vector<int> seats;
  if (std::ranges::none_of(seats_, [](const Seat& seat) { return seat.request.has_value(); })) return seats;
  for (const Seat& seat : seats_) {
    if (seat.active && !seat.request) seats.push_back(index_of(seat));
  }
  return seats;
}

}  // namespace covey::server
