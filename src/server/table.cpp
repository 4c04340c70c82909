#include "server/table.h"

#include "base/log.h"
#include "kernels/rule_codec.h"

namespace covey::server {
namespace {

void reply(Guest& guest, std::uint64_t id, Message message) {
  message.head.kind = static_cast<std::uint8_t>(Kind::answer);
  message.head.id = id;
  guest.channel.send(std::move(message));
}

}  // namespace

Table::Table(Spec spec, int server, double patience, std::shared_ptr<Accountant> accountant)
    : spec_(std::move(spec)),
      server_(server),
      patience_(patience),
      chunks_(spec_.tensors, spec_.servers),
      rounds_(spec_, chunks_, server, std::bind_front(&Table::answer, this)),
      gate_(Gate::make(spec_, std::move(accountant), [this] { rounds_.add_noise_alone(); })),
      next_log_(patience) {}

void Table::admit(Guest& guest, const Spec& spec, int server, std::int64_t seat) {
  if (spec.terms != spec_.terms) {
    const auto ours = split(spec_.terms + "\nnothing more", '\n');
    const auto theirs = split(spec.terms + "\nnothing more", '\n');
    const auto [our, their] = std::mismatch(ours.begin(), ours.end() - 1, theirs.begin(), theirs.end() - 1);
    fail("a model or options with ", *their, ", where the chief has ", *our);
  }
  Spec comparable = spec;
  if (seat == kAnySeat && spec_.survives_losses()) {
    comparable.seats = spec_.seats;  // Only the chief says how many clients it expects.
    comparable.waiting.round_seconds = spec_.waiting.round_seconds;
    seat = seated_.empty() ? 1 : seated_.rbegin()->first + 1;
  } else if (seat < kNoSeat || seat >= spec_.seats) {
    fail("a seat that does not exist");
  }
  if (comparable.encode() != spec_.encode() || server != server_) fail("other settings, or another list of servers");
  if (seat >= Spec::kMaxSeats) fail("one client more than the limit of ", Spec::kMaxSeats);
  guest.seat = static_cast<int>(seat);
  if (guest.seat != kNoSeat && !seated_.emplace(guest.seat, &guest).second) fail("a seat that is taken");
  guests_.push_back(&guest);
  if (stopped_) guest.channel.send(make_message(Kind::stop));
}

void Table::handle(Guest& guest, Message request) {
  const Kind kind = kind_of(request);
  const Message::Head head = request.head;
  if (kind >= Kind::push && kind <= Kind::store &&
      (head.chunk >= chunks_.size() || chunks_[head.chunk].server != server_))
    fail("a request for a chunk that is not here");
  if (guest.seat == kNoSeat && kind != Kind::pull) fail("a change without a seat");
  if (kind == Kind::store && spec_.survives_losses() && guest.seat != 0) fail("weights, which only the chief may set");
  switch (kind) {
    case Kind::rules: rounds_.terms(guest.seat).rules = decode_rules(request.text(), spec_.tensors.size()); break;
    case Kind::members:
      if (spec_.survives_losses()) fail("a round's members, which the chief chooses");
      rounds_.terms(guest.seat).members = decode_seats(request.text());
      break;
    case Kind::push: rounds_.push(guest.seat, std::move(request)); break;
    case Kind::apply:
    case Kind::pull:
    case Kind::store: reply(guest, head.id, rounds_.serve(guest.seat, request)); break;
    case Kind::gate:
      if (head.form >= static_cast<std::uint8_t>(Signal::leave)) fail("a signal of unknown kind");
      if (head.id != 0) guest.gate_request = head.id;
      gate_->on(guest.seat, static_cast<Signal>(head.form), head.number, seconds_since(began_));
      break;
    case Kind::stop:
      gate_->stop();
      if (!std::exchange(stopped_, true)) tell_all(make_message(Kind::stop));
      break;
    default: fail("a request of unknown kind");
  }
}

void Table::dismiss(Guest& guest, const std::string& fault) {
  std::erase(guests_, &guest);
  if (!fault.empty() && !spec_.survives_losses()) tell_all(make_message(Kind::error).with_text(fault));
  if (!fault.empty() && spec_.survives_losses()) log(fault, "; the other clients go on");
  if (guest.seat == kNoSeat) return;
  seated_[guest.seat] = nullptr;
  gate_->on(guest.seat, Signal::leave, 0, seconds_since(began_));
  rounds_.lose(guest.seat);
}

void Table::advance() {
  try {
    for (Verdict& verdict : gate_->decide(seconds_since(began_))) {
      // Sampling protects a client only while the others do not learn who was drawn.
      if (spec_.survives_losses() && !verdict.members.empty())
        rounds_.terms(verdict.seat).members = std::exchange(verdict.members, {verdict.seat});
      if (const Guest* guest = seated_[verdict.seat]) answer(verdict.seat, guest->gate_request, verdict.encode());
    }
  } catch (const std::exception& error) {  // Such as a privacy record that cannot be written.
    tell_all(make_message(Kind::error).with_text(error.what()));
  }
  if (seconds_since(moved_) > next_log_) log_long_wait();
}

void Table::log_long_wait() {
  std::vector<int> seats = gate_->awaited();
  if (seats.empty()) seats = rounds_.awaited();
  if (seats.empty()) {
    moved_ = Clock::now();
    return;
  }
  std::vector<std::string> names;
  for (const int seat : seats) {
    const auto found = seated_.find(seat);
    names.push_back(found != seated_.end() && found->second != nullptr ? found->second->name
                                                                       : "one that has yet to come");
  }
  log("server ", server_, " has waited ", static_cast<int>(seconds_since(moved_)), " s for ", join(names));
  next_log_ *= 2;
}

void Table::answer(int seat, std::uint64_t id, Message message) {
  moved_ = Clock::now();
  next_log_ = patience_;
  if (Guest* guest = seated_[seat]) reply(*guest, id, std::move(message));
}

void Table::tell_all(const Message& message) const {
  for (Guest* guest : guests_) guest->channel.send(message);
}

}  // namespace covey::server
