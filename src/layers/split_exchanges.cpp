// This file has what split layers send. split_layers.cpp has what they compute.
#include <ranges>

#include "base/text.h"
#include "kernels/reduce.h"
#include "layers/split_layers.h"

namespace covey {

Round SplitLayers::open(const Pass& pass, bool backward) {
  return {*worker_.communicator,
          lines_[pass.axis],
          pass.parameter,
          backward,
          {pass.own_rows, worker_.now().factors.oldest_split_pass(passes_ + (backward ? 0 : 1))}};
}

void SplitLayers::take_answers(Round& round, Pass& pass, bool backward) {
  Arrangement& now = worker_.now();
  const auto answers = round.answers();
  std::vector<std::size_t> borders = {0};
  for (const int rank : now.holding(pass.parameter).line) {
    borders.push_back(borders.back() + answers[rank].rows);
    now.factors.forget_split_passes(rank, answers[rank].oldest_pass);
  }
  if (!pass.borders.empty() && borders != pass.borders) {
    fail("the workers are in different passes through layer ", worker_.model[pass.parameter].label(),
         "; all must run them in the same order");
  }
  pass.borders = std::move(borders);
  if (backward) return;
  now.shards.settle(pass.parameter);
  if (const auto bias = bias_of(pass.parameter)) now.shards.settle(*bias);
}

// Gives every member all members' rows. This worker's own are handled first, while the others' are on their way.
Matrix SplitLayers::spread(Pass& pass, const Matrix& own, bool backward, bool keep, const Body& on_arrival) {
  Round round = open(pass, backward);
  const std::vector<int> others = round.others();
  for (const int member : others) round.send(member, own);
  take_answers(round, pass, backward);
  const std::size_t rows = pass.borders.back();
  Matrix all = keep ? reserve(pass, rows, own.columns, own.dtype) : Matrix::allocate(rows, own.columns, own.dtype);
  for (const int member : others) round.receive(member, pass.rows_of(member, all));
  std::ranges::copy(own.span(), pass.rows_of(round.own(), all).data);
  on_arrival(round.own(), pass.rows_of(round.own(), all));
  for (const int member : others | std::views::reverse) {
    round.wait_for(member);
    on_arrival(member, pass.rows_of(member, all));
  }
  round.finish();
  return all;
}

// Gives every member the sum of all members' results for its rows. This worker's own are computed last, while those
// for the others are on their way.
Matrix SplitLayers::collect(Pass& pass, std::size_t columns, bool backward, const Body& compute) {
  const DType dtype = worker_.model[pass.parameter].dtype;
  Round round = open(pass, backward);
  const std::vector<int> others = round.others();
  const Matrix parts = Matrix::allocate(others.size() * pass.own_rows, columns, dtype);
  const auto part = [&](std::size_t index) { return parts.slice(index * pass.own_rows, pass.own_rows); };
  // If the row counts are known already, the roll call is awaited only after all other work.
  const bool knows_rows = !pass.borders.empty();
  if (!knows_rows) take_answers(round, pass, backward);
  for (const int member : others) {
    const Matrix theirs = Matrix::allocate(pass.borders[member + 1] - pass.borders[member], columns, dtype);
    compute(member, theirs);
    round.send(member, theirs);
  }
  Matrix sum = Matrix::allocate(pass.own_rows, columns, dtype);
  for (std::size_t index = 0; index < others.size(); ++index) round.receive(others[index], part(index));
  compute(round.own(), sum);
  if (knows_rows) take_answers(round, pass, backward);
  round.finish();
  for (std::size_t index = 0; index < others.size(); ++index)
    kernels::reduce(dtype, Op::sum, sum.data, part(index).data, sum.count());
  return sum;
}

Matrix SplitLayers::to_own(Pass pass, const Matrix& shared, std::size_t units, bool backward) {
  Round round = open(pass, backward);
  std::vector<std::pair<Block, Matrix>> parts;
  for (int member = 0; member < lines_[pass.axis].size(); ++member) {
    const auto [first, count] = worker_.now().plan.units_of(pass.axis, member, units);
    const bool is_own = member == round.own();
    parts.emplace_back(Block{0, pass.own_rows, first, count},
                       is_own ? pass.rows_of(member, shared) : Matrix::allocate(pass.own_rows, count, shared.dtype));
    if (is_own) continue;
    round.send(member, pass.rows_of(member, shared));
    round.receive(member, parts.back().second);
  }
  take_answers(round, pass, true);
  round.finish();
  Matrix own = Matrix::allocate(pass.own_rows, units, shared.dtype);
  for (const auto& [block, part] : parts) own.copy_in(block, part.data);
  return own;
}

Matrix SplitLayers::to_shared(Pass& pass, const Matrix& own, bool backward) {
  const auto block_of = [&](int member) {
    const auto [first, count] = worker_.now().plan.units_of(pass.axis, member, own.columns);
    return Block{0, own.rows, first, count};
  };
  Round round = open(pass, backward);
  for (const int member : round.others()) {
    const Matrix theirs = Matrix::allocate(own.rows, block_of(member).columns, own.dtype);
    own.copy_out(block_of(member), theirs.data);
    round.send(member, theirs);
  }
  take_answers(round, pass, backward);
  Matrix shared = Matrix::allocate(pass.borders.back(), block_of(round.own()).columns, own.dtype);
  for (const int member : round.others()) round.receive(member, pass.rows_of(member, shared));
  own.copy_out(block_of(round.own()), pass.rows_of(round.own(), shared).data);
  round.finish();
  return shared;
}

}  // namespace covey
