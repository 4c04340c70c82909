#include "step/sum_stream.h"

#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/text.h"

namespace covey {
namespace {

bool goes_by_samples(std::span<const double> weights, std::span<const Report> reports) {
  std::optional<double> ratio;
  for (std::size_t rank = 0; rank < weights.size(); ++rank) {
    if ((weights[rank] != 0) != reports[rank].contributes()) return false;
    if (weights[rank] == 0) continue;
    const double own = reports[rank].samples / weights[rank];
    if (std::abs(own / ratio.value_or(own) - 1) > 1e-13) return false;
    ratio = own;
  }
  return true;
}

}  // namespace

SumStream::SumStream(const Arena& arena, const LocalGradients& gradients, server::Remote& remote, std::byte* sums,
                     bool guesses)
    : arena_(arena),
      gradients_(gradients),
      remote_(remote),
      sums_(sums),
      guesses_(guesses),
      left_(arena.size()),
      is_ready_(arena.size()),
      pushed_(arena.size()),
      expected_(arena.size(), true),
      answered_(remote.chunks().size(), 1),
      squares_(remote.chunks().size()) {}

void SumStream::send(std::size_t parameter) {
  if (!guesses_ || gradients_.reduced()) return;
  if (left_ == arena_.size()) early_weight_ = gradients_.weight();
  stale_ = stale_ || parameter >= left_;
  is_ready_[parameter] = true;
  // A parameter that had no gradient in the last step, such as a frozen one, does not hold up those before it.
  while (!stale_ && left_ > 0 && (is_ready_[left_ - 1] || !expected_[left_ - 1]))
    push_next(is_ready_[left_ - 1], early_weight_, true);
}

// With `copies`, the framework may write to the gradient again before it has left.
void SumStream::push_next(bool has_gradient, double weight, bool copies) {
  const server::Chunks& chunks = remote_.chunks();
  pushed_[--left_] = has_gradient;
  for (std::size_t index = chunks.first_of[left_ + 1]; index-- > chunks.first_of[left_];) {
    const server::Chunk& chunk = chunks[index];
    server::Client::Fill fill = [&chunk, has_gradient, values = arena_.data(Arena::gradients) + chunk.offset] {
      return has_gradient ? chunk.pack_gradient(values) : server::Message{};
    };
    if (copies) fill = [message = fill()] { return message; };
    const auto lock = remote_.client().lock();
    answered_[index] = 0;
    remote_.push(index, weight, std::move(fill), [this, index, &chunk](const server::Message& answer) {
      // Zeros are written only if needed, so that a frozen parameter's pages take no memory.
      if (sums_ != nullptr && server::form_of(answer) != server::Form::dense &&
          !all_zero({sums_ + chunk.offset, chunk.bytes}))
        std::fill_n(sums_ + chunk.offset, chunk.bytes, std::byte{});
      if (sums_ != nullptr) chunk.unpack(answer, sums_ + chunk.offset);
      squares_[index] = answer.head.weight;
      answered_[index] = 1;
    });
  }
}

void SumStream::describe(Report& own, std::span<const std::uint8_t> forms) {
  factor_.reset();
  if (left_ == arena_.size()) return;
  bool holds = !stale_ && own.contributes() && own.samples == early_weight_;
  for (std::size_t parameter = left_; parameter < arena_.size(); ++parameter)
    holds = holds && pushed_[parameter] == (forms[parameter] != kNoGradient);
  own.news |= holds ? kPushedEarly : kPushedEarly | kPushedStale;
}

void SumStream::begin_anew() {
  left_ = arena_.size();
  stale_ = false;
  is_ready_.assign(is_ready_.size(), false);
}

double SumStream::complete(const Contributions& from, std::span<const Report> reports, int rank) {
  if (factor_) return *factor_;
  const auto any_has = [&](GradientNews flag) {
    return std::ranges::any_of(reports, [&](const Report& report) { return (report.news & flag) != 0; });
  };
  const bool by_samples = !from.reduced && goes_by_samples(from.weights, reports);
  if (any_has(kPushedStale) || (any_has(kPushedEarly) && !by_samples)) {
    while (left_ > 0) push_next(false, 0, false);
    remote_.wait_for_pushes();
    begin_anew();
  }
  // Where every arena holds the combined gradient, one copy of it is enough.
  double weight = from.reduced ? (rank == 0 ? 1 : 0) : from.weights[rank];
  if (by_samples && weight != 0) weight = reports[rank].samples;
  while (left_ > 0) push_next(weight != 0 && from.forms[rank][left_ - 1] != kNoGradient, weight, false);
  if (!from.reduced) expected_ = pushed_;
  begin_anew();
  const bool adds = !from.reduced && from.combine != Combine::min && from.combine != Combine::max;
  return factor_.emplace(adds ? std::accumulate(from.weights.begin(), from.weights.end(), 0.0) : 1);
}

void SumStream::end_step() {
  stale_ = left_ < arena_.size();  // The step was skipped with a round under way.
  is_ready_.assign(is_ready_.size(), false);
}

void SumStream::wait_for(std::size_t chunk) {
  remote_.client().wait([&] { return answered_[chunk] != 0; }, "step()");
}

}  // namespace covey
