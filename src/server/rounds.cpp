#include "server/rounds.h"

#include <cmath>

#include "base/bytes.h"
#include "base/text.h"
#include "kernels/reduce.h"
#include "server/noise.h"

namespace covey::server {

Rounds::Rounds(const Spec& spec, const Chunks& chunks, int server, Answer answer)
    : spec_(spec), chunks_(chunks), answer_(std::move(answer)) {
  if (spec.duty != Duty::reduce) shard_.emplace(chunks, server, spec.codec);
}

Shard& Rounds::shard() {
  if (!shard_) fail("a request for weights to a reducer, which holds none");
  return *shard_;
}

void Rounds::push(int index, Message request) {
  Seat& seat = seats_[index];
  const std::size_t chunk = request.head.chunk;
  if (!std::isfinite(request.head.weight) || request.head.weight < 0) fail("a push of weight ", request.head.weight);
  if (codec_of(request) != Compression::none && codec_of(request) != spec_.codec)
    fail("a push with a compression that the job does not use");
  // It is unpacked here, so that a malformed push is blamed on its sender.
  request.body = chunks_[chunk].unpack_gradient(request);
  seat.unanswered += chunks_[chunk].bytes;
  if (seat.unanswered > kMaxWindowBytes + kMaxChunkBytes)
    fail("more than ", kMaxWindowBytes, " bytes of pushes at once");
  const std::vector<int>& members = seat.terms.members;
  if (members.empty() && !spec_.survives_losses()) return close(chunk, {.pushes = {{index, std::move(request)}}});
  if (!std::ranges::binary_search(members, index)) fail("a push to a round of which it is no member");
  Round& round = open_.try_emplace(chunk, Round{members}).first->second;
  if (round.members != members || !round.pushes.emplace(index, std::move(request)).second) fail("a push out of turn");
  close_if_complete(chunk);
}

bool Rounds::awaits(const Round& round, int seat) const {
  const auto known = seats_.find(seat);
  return !round.pushes.contains(seat) && (known == seats_.end() || !known->second.gone);
}

void Rounds::close_if_complete(std::size_t chunk) {
  const Round& round = open_.at(chunk);
  if (std::ranges::none_of(round.members, [&](int seat) { return awaits(round, seat); }))
    close(chunk, open_.extract(chunk).mapped());
}

Rounds::Sum Rounds::add_up(const Chunk& chunk, const Round& round) const {
  Sum sum;
  const auto add = [&](Matrix values, double weight) {
    sum.terms.push_back({values.data, weight});
    sum.parts.push_back(std::move(values));
  };
  // A lone push is scaled by its weight, and the pushes of a round are averaged by their weights.
  double total = round.members.empty() ? 1 : 0;
  for (const auto& [seat, push] : round.pushes) total += round.members.empty() ? 0 : push.head.weight;
  // With privacy every client counts alike, and the divisor must not tell how many there were.
  const bool is_private = spec_.privacy.clip > 0;
  if (is_private) total = spec_.waiting.fraction * spec_.seats;
  for (const auto& [seat, push] : round.pushes) {
    if (form_of(push) == Form::absent || push.head.weight == 0) continue;
    sum.exists = true;
    if (push.body.keeper) {
      add(push.body, (is_private ? 1 : push.head.weight) / total);
    } else if (spec_.op != Op::sum) {  // Zeros may be the least or the greatest.
      add(Matrix::allocate(1, chunk.bytes, DType::uint8), 1);
      std::ranges::fill(sum.parts.back().span(), std::byte{});
    }
  }
  if (is_private) add(secure_noise(chunk), spec_.privacy.noise * spec_.privacy.clip / total);
  sum.exists = sum.exists || is_private;
  return sum;
}

kernels::Gradient Rounds::gradient_of(const Chunk& chunk, const Sum& sum) const {
  return {.dtype = chunk.dtype, .count = chunk.count(), .op = spec_.op, .terms = sum.terms};
}

void Rounds::update(std::size_t chunk, int seat, const kernels::Gradient& gradient) {
  const std::vector<Rule>& rules =
      terms(spec_.survives_losses() ? 0 : seat).rules;  // The chief's rules hold for all clients.
  if (rules.empty()) fail("a gradient before any rules");
  shard().update(chunk, rules[chunks_[chunk].tensor], gradient);
}

void Rounds::close(std::size_t index, const Round& round) {
  const Chunk& chunk = chunks_[index];
  const Sum sum = add_up(chunk, round);
  Message result = Chunk::zeros();
  if (spec_.duty == Duty::update) {
    if (sum.exists) update(index, round.pushes.empty() ? 0 : round.pushes.begin()->first, gradient_of(chunk, sum));
  } else {
    Matrix mean;
    if (!sum.terms.empty()) {
      mean = Matrix::allocate(1, chunk.bytes, DType::uint8);
      kernels::combine(gradient_of(chunk, sum), std::array{mean.data});
      if (spec_.duty == Duty::reduce) result = chunk.pack_gradient(mean.data);
      result.head.weight = kernels::sum_of_squares(chunk.dtype, mean.data, chunk.count());
    }
    if (spec_.duty == Duty::hold) held_[index] = mean;
  }
  for (const auto& [seat, push] : round.pushes) {
    seats_[seat].unanswered -= chunk.bytes;
    answer_(seat, push.head.id, spec_.duty == Duty::update ? shard().changes(index, push.head.number) : result);
  }
}

Message Rounds::serve(int seat, const Message& request) {
  const std::size_t index = request.head.chunk;
  const Chunk& chunk = chunks_[index];
  if (kind_of(request) == Kind::store) return {{.number = shard().store(request)}};
  if (const auto held = held_.find(index); held != held_.end()) {
    const Matrix mean = held->second;
    if (kind_of(request) == Kind::apply) {
      const std::array term = {kernels::Term{mean.data, request.head.weight}};
      held_.erase(held);
      update(index, seat, {chunk.dtype, chunk.count(), Op::sum, std::span(term).first(mean.keeper ? 1 : 0)});
    } else if (request.head.slot == kSum) {
      return mean.keeper ? chunk.pack_gradient(mean.data) : Message{};
    }
  }
  if (request.head.slot != kValues) return shard().read(index, request.head.slot);
  std::int64_t version = request.head.number;
  if (!request.text().empty())
    version = shard().version_with(index, Reader(request.text()).get<std::uint32_t>(), version);
  return shard().changes(index, version);
}

void Rounds::lose(int seat) {
  seats_[seat].gone = true;
  for (auto next = open_.begin(); next != open_.end();) close_if_complete(next++->first);
}

void Rounds::add_noise_alone() {
  for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) close(chunk, {});
}

std::vector<int> Rounds::awaited() const {
  if (open_.empty()) return {};
  const Round& round = open_.begin()->second;
  std::vector<int> seats = round.members;
  std::erase_if(seats, [&](int seat) { return !awaits(round, seat); });
  return seats;
}

}  // namespace covey::server
