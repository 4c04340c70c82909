#include "strategy/owner.h"

namespace covey {
namespace {

bool counts(const Contributions& from, std::size_t rank, std::size_t parameter) {
  return from.exists[rank][parameter] != 0 && (from.reduced || from.weights[rank] != 0);
}

Op op_for(const Contributions& from) {
  if (from.reduced) return Op::sum;
  if (from.combine == Combine::min) return Op::min;
  return from.combine == Combine::max ? Op::max : Op::sum;
}

}  // namespace

Owner::Owner(int rank, const Arena& arena, const Pieces& pieces, Replicas& replicas,
             std::vector<GradientExchange*> exchanges)
    : rank_(rank), arena_(arena), pieces_(pieces), replicas_(replicas), exchanges_(std::move(exchanges)) {}

bool Owner::is_used(const Contributions& from, std::size_t parameter) {
  // A worker that is only standing in still holds gradients that the others have since dropped.
  const auto has_it = [&](const auto& exists) { return exists[parameter] != 0; };
  if (from.reduced) return std::ranges::all_of(from.exists, has_it);
  for (std::size_t rank = 0; rank < from.weights.size(); ++rank) {
    if (counts(from, rank, parameter)) return true;
  }
  return false;
}

template <class Body>
void Owner::for_each_owned(const Contributions& from, std::size_t parameter, Body body) {
  const DType dtype = arena_.parameter(parameter).dtype;
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner != rank_) continue;
    terms_.clear();
    if (from.reduced) terms_.push_back({arena_.data(Arena::gradients) + piece.offset, 1});
    for (int rank = 0; !from.reduced && rank < std::ssize(from.weights); ++rank) {
      if (counts(from, rank, parameter))
        terms_.push_back({exchanges_[parameter]->offered(rank, piece), from.weights[rank]});
    }
    body(piece,
         kernels::Gradient{.dtype = dtype, .count = piece.bytes / size_of(dtype), .op = op_for(from), .terms = terms_});
  }
}

double Owner::squared_norm(const Contributions& from, std::size_t parameter) {
  double total = 0;
  for_each_owned(from, parameter,
                 [&](const Piece&, const kernels::Gradient& gradient) { total += kernels::squared_norm(gradient); });
  return total;
}

void Owner::publish_gradient(const Contributions& from, std::size_t parameter) {
  for_each_owned(from, parameter, [&](const Piece& piece, const kernels::Gradient& gradient) {
    const auto nearby = replicas_.nearby(Arena::gradients, piece);
    targets_.assign(nearby.begin(), nearby.end());
    targets_.push_back(arena_.data(Arena::gradients) + piece.offset);
    kernels::combine(gradient, targets_);
    replicas_.send_far(Arena::gradients, piece);
  });
}

void Owner::update(const Contributions& from, std::size_t parameter, const Rule& rule, double scale,
                   OptimizerState& state) {
  const std::int64_t step = ++state.updates[parameter];
  for_each_owned(from, parameter, [&](const Piece& piece, kernels::Gradient gradient) {
    gradient.scale = scale;
    kernels::update(rule, gradient,
                    {.own = arena_.data(Arena::weights) + piece.offset,
                     .replicas = replicas_.nearby(Arena::weights, piece),
                     .state = state.of(piece),
                     .step = step});
    replicas_.send_far(Arena::weights, piece);
  });
}

}  // namespace covey
