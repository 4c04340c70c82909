#pragma once

#include <memory>

#include "server/accountant.h"

namespace covey::server {

/// What a worker tells the gate. Those marked * get a verdict.
enum class Signal : std::uint8_t {
  arrive,  ///< * It wants to push what it computed in the round of that number.
  done,    ///< Its pushes of that round have been applied; or, under `paced`, those of that many more steps.
  ready,   ///< * A client waits to be sampled.
  away,    ///< It is inside a collective call, perhaps waiting for those that wait for it.
  back,
  rest,     ///< It has no batches left.
  finish,   ///< * A client rests until all do.
  restart,  ///< * All have rested, and it may train again.
  leave
};

struct Verdict {
  enum class Outcome : std::uint8_t { go, late, exhausted };

  int seat = 0;
  Outcome outcome = Outcome::go;
  std::int64_t round = 0;
  double epsilon = 0;
  std::vector<int> members;  ///< The seats whose pushes make up the round.

  [[nodiscard]] Message encode() const;
  static Verdict decode(const Message& message);
};

std::string encode_seats(std::span<const int> seats);
/// The seats must be in ascending order.
std::vector<int> decode_seats(std::string_view bytes);

/// Decides who may push, and when. It knows no socket and no clock: times are seconds from any start.
class Gate {
 public:
  /// `accountant` is null without privacy. `on_empty_round` is for a private round to which nobody pushes.
  static std::unique_ptr<Gate> make(const Spec& spec, std::shared_ptr<Accountant> accountant = {},
                                    std::function<void()> on_empty_round = {});

  explicit Gate(const Spec& spec) : waiting_(spec.waiting), seats_(spec.seats) {}
  virtual ~Gate() = default;

  void on(int index, Signal signal, std::int64_t number, double now);
  /// No client is sampled from now on.
  void stop() { stopped_ = true; }
  std::vector<Verdict> decide(double now);
  /// Returns the seats that keep another one waiting.
  [[nodiscard]] std::vector<int> awaited() const;

 protected:
  struct Seat {
    bool active = true;  ///< Others wait for it.
    bool gone = false;
    bool present = false;  ///< It has sent at least one signal.
    std::optional<Signal> request;
    std::int64_t number = 0;  ///< The number that came with its request.
    double asked_at = 0;
    std::optional<double> away_since;
    std::int64_t steps = 0;
    bool member = false;  ///< It takes part in the round that is under way.
  };

  virtual void note(Seat& seat, Signal signal, std::int64_t number) = 0;
  virtual void judge(double now) = 0;
  void answer(const Seat& seat, Verdict verdict);
  [[nodiscard]] int index_of(const Seat& seat) const { return static_cast<int>(&seat - seats_.data()); }
  /// Lets those that arrived in this round push together, and returns how many they are.
  std::size_t close_round(double epsilon = 0);
  [[nodiscard]] bool has_arrived(const Seat& seat) const {
    return seat.request == Signal::arrive && seat.number == round_;
  }

  Waiting waiting_;
  std::vector<Seat> seats_;
  std::int64_t round_ = 0;
  bool stopped_ = false;

 private:
  std::vector<Verdict> verdicts_;
};

std::unique_ptr<Gate> make_sampling_gate(const Spec& spec, std::shared_ptr<Accountant> accountant,
                                         std::function<void()> on_empty_round);

}  // namespace covey::server
