#include <cmath>

#include "server/gate.h"
#include "server/noise.h"

namespace covey::server {
namespace {

// Federated rounds. A round samples among the clients that are ready; they train, arrive, and then push together. The
// first seat is the chief's, whose weights the first round starts from.
class SamplingGate final : public Gate {
 public:
  SamplingGate(const Spec& spec, std::shared_ptr<Accountant> accountant, std::function<void()> on_empty_round)
      : Gate(spec),
        expected_(spec.seats),
        accountant_(std::move(accountant)),
        on_empty_round_(std::move(on_empty_round)) {}

 private:
  void note(Seat& seat, Signal signal, std::int64_t /*number*/) override {
    if (signal == Signal::ready || signal == Signal::rest || signal == Signal::finish) seat.member = false;
  }

  [[nodiscard]] double epsilon() const { return accountant_ ? accountant_->epsilon() : 0; }

  [[nodiscard]] bool is_overdue(double now) const {
    return waiting_.round_seconds > 0 && now - phase_began_ > waiting_.round_seconds;
  }

  void judge(double now) override {
    for (const Seat& seat : seats_) {
      const bool missed = seat.request == Signal::arrive && !(training_ && seat.member && has_arrived(seat));
      if (missed || (stopped_ && seat.request == Signal::ready))
        answer(seat, {.outcome = Verdict::Outcome::late, .epsilon = epsilon()});
    }
    if (training_) end_training(now);
    if (training_ || std::ranges::any_of(seats_, &Seat::member)) return;
    if (std::ranges::count_if(seats_, &Seat::present) < expected_) return;
    if (std::ranges::none_of(seats_, &Seat::active)) return let_all_finish();
    if (may_begin(now)) begin_round(now);
  }

  void end_training(double now) {
    const auto trains = [&](const Seat& seat) { return seat.member && seat.active && !has_arrived(seat); };
    const bool any_arrived = std::ranges::any_of(seats_, [&](const Seat& seat) { return has_arrived(seat); });
    if (std::ranges::any_of(seats_, trains) && !(is_overdue(now) && any_arrived)) return;
    // With no client left, the round never happened.
    const bool counts = any_arrived || (!stopped_ && std::ranges::any_of(seats_, &Seat::active));
    if (accountant_ && counts) accountant_->spend_a_round();
    if (close_round(epsilon()) == 0 && accountant_ && counts) on_empty_round_();
    round_ += counts ? 1 : 0;
    training_ = false;
    gathers_ = false;
  }

  // At the start, and after all have finished, a round waits for every client to be ready.
  bool may_begin(double now) {
    if (std::ranges::count(seats_, Signal::ready, &Seat::request) == 0) {
      phase_began_ = now;
      return false;
    }
    const auto is_missing = [](const Seat& seat) { return seat.active && !seat.request; };
    return !gathers_ || std::ranges::none_of(seats_, is_missing) || (is_overdue(now) && !is_missing(seats_[0]));
  }

  void begin_round(double now) {
    std::vector<std::pair<double, Seat*>> lots;
    const std::vector<double> draws = secure_uniforms(seats_.size());
    for (Seat& seat : seats_) {
      if (seat.request == Signal::ready) lots.emplace_back(draws[index_of(seat)], &seat);
    }
    if (accountant_ && !accountant_->allows_a_round()) {
      for (const auto& [draw, seat] : lots)
        answer(*seat, {.outcome = Verdict::Outcome::exhausted, .epsilon = epsilon()});
      return;
    }
    if (accountant_) {  // The accounting is valid only if each client is drawn independently, even if none is.
      std::erase_if(lots, [&](const auto& lot) { return lot.first >= waiting_.fraction; });
    } else {
      std::ranges::sort(lots);
      lots.resize(std::max(1L, std::lround(waiting_.fraction * static_cast<double>(lots.size()))));
    }
    for (const auto& [draw, seat] : lots) {
      seat->member = true;
      answer(*seat, {.epsilon = epsilon()});
    }
    training_ = true;
    phase_began_ = now;
  }

  void let_all_finish() {
    for (Seat& seat : seats_) {
      if (seat.request != Signal::finish) continue;
      answer(seat, {.epsilon = epsilon()});
      seat.active = gathers_ = true;
    }
  }

  int expected_;
  std::shared_ptr<Accountant> accountant_;
  std::function<void()> on_empty_round_;
  bool training_ = false;
  bool gathers_ = true;
  double phase_began_ = 0;
};

}  // namespace

std::unique_ptr<Gate> make_sampling_gate(const Spec& spec, std::shared_ptr<Accountant> accountant,
                                         std::function<void()> on_empty_round) {
  return std::make_unique<SamplingGate>(spec, std::move(accountant), std::move(on_empty_round));
}

}  // namespace covey::server
