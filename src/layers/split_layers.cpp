// This file has what each kind of split layer computes. split_exchanges.cpp has what they send.
#include "layers/split_layers.h"

#include "base/text.h"
#include "kernels/reduce.h"
#include "layers/touched_rows.h"

namespace covey {
namespace {

using Kind = plan::Weight::Kind;

// An empty product is handled here, since frameworks differ on it.
void multiply_into(const SplitLayers::Multiply& multiply, const Matrix& left, const Matrix& right, bool transposed,
                   const Matrix& out) {
  if (left.columns == 0) std::ranges::fill(out.span(), std::byte{});
  if (left.columns > 0 && out.count() > 0) multiply(left, right, transposed, out);
}

}  // namespace

SplitLayers::SplitLayers(Worker& worker, LocalGradients& gradients) : worker_(worker), gradients_(gradients) {
  const plan::Mesh& mesh = worker.now().plan.mesh;
  for (int axis = 0; axis < mesh.axes(); ++axis)
    lines_.push_back(worker.group.subgroup(mesh.line(axis, worker.group.rank())));
}

bool SplitLayers::runs(std::size_t parameter, bool embedding) const {
  return is_split(parameter) && worker_.model[parameter].kind == (embedding ? Kind::embedding : Kind::linear);
}

bool SplitLayers::accepts(std::size_t parameter, const Pass& source) const {
  const plan::Placement& placement = worker_.now().plan.placements.at(parameter);
  return runs(parameter, false) && placement.choice == plan::Choice::rows && placement.axis == source.axis &&
         worker_.model[parameter].columns == source.units;
}

void SplitLayers::gather(std::size_t parameter) {
  worker_.arrivals.wait_for_all();
  worker_.now().shards.gather(parameter);
}

std::pair<Matrix, SplitLayers::Pass> SplitLayers::forward(std::size_t parameter, const Matrix& input,
                                                          const Request& request, const Multiply& multiply) {
  const plan::Weight& weight = worker_.model.at(parameter);
  const plan::Placement& placement = worker_.now().plan.placements[parameter];
  const bool embeds = weight.kind == Kind::embedding;
  const std::size_t columns = embeds                      ? 1
                              : request.source != nullptr ? worker_.now().shards.of(parameter).columns
                                                          : weight.columns;
  if (const DType dtype = embeds ? DType::int64 : weight.dtype; input.dtype != dtype || input.columns != columns) {
    fail("layer ", weight.label(), " takes rows of ", columns, " ", name_of(dtype), ", and was given ", input.columns,
         " ", name_of(input.dtype));
  }
  worker_.arrivals.wait_for_all();
  Pass pass{.parameter = parameter,
            .axis = placement.axis,
            .member = lines_[placement.axis].rank(),
            .own_rows = input.rows,
            .units = embeds ? weight.columns : weight.rows};
  Matrix output = embeds                                   ? look_up(pass, input)
                  : placement.choice == plan::Choice::rows ? forward_by_rows(pass, input, request, multiply)
                                                           : forward_by_columns(pass, input, request, multiply);
  if (!request.trains) pass.input = {};
  return {std::move(output), std::move(pass)};
}

Matrix SplitLayers::forward_by_columns(Pass& pass, const Matrix& input, const Request& request,
                                       const Multiply& multiply) {
  const Matrix weights = worker_.now().shards.of(pass.parameter);
  const auto bias = request.with_bias ? bias_of(pass.parameter) : std::nullopt;
  Matrix output;
  pass.input = spread(pass, input, false, request.trains, [&](int member, const Matrix& rows) {
    if (!output.keeper) output = Matrix::allocate(pass.borders.back(), weights.rows, weights.dtype);
    const Matrix part = pass.rows_of(member, output);
    multiply_into(multiply, rows, weights, true, part);
    for (std::size_t row = 0; bias && row < part.rows; ++row) {
      kernels::reduce(part.dtype, Op::sum, part.row(row), worker_.now().shards.of(*bias).data, part.columns);
    }
  });
  if (request.trains) worker_.now().factors.send(pass.parameter, pass.input);
  pass.added_bias = bias.has_value();
  pass.output_is_shared = worker_.now().plan.placements[pass.parameter].paired != 0;
  return pass.output_is_shared ? output : to_own(pass, output, pass.units, false);
}

Matrix SplitLayers::forward_by_rows(Pass& pass, const Matrix& input, const Request& request, const Multiply& multiply) {
  const Matrix weights = worker_.now().shards.of(pass.parameter);
  pass.input_is_shared = request.source != nullptr;
  if (pass.input_is_shared) {
    pass.own_rows = request.source->own_rows;
    // The loop may have edited a gathered copy, and settling that needs the roll call first.
    if (!worker_.now().shards.is_gathered(pass.parameter)) pass.borders = request.source->borders;
  }
  const Matrix shared = pass.input_is_shared ? input : to_shared(pass, input, false);
  Matrix output = collect(pass, weights.rows, false, [&](int member, const Matrix& part) {
    if (pass.borders.back() != shared.rows)
      fail("the workers' inputs to layer ", worker_.model[pass.parameter].label(), " are of different passes");
    multiply_into(multiply, pass.rows_of(member, shared), weights, true, part);
  });
  if (request.trains) pass.input = copy_to_factors(pass, shared);
  return output;
}

Matrix SplitLayers::look_up(Pass& pass, const Matrix& numbers) {
  const plan::Weight& weight = worker_.model[pass.parameter];
  const Matrix table = worker_.now().shards.of(pass.parameter);
  const std::size_t first = worker_.now().holding(pass.parameter).block(worker_.group.rank()).first_row;
  pass.input = spread(pass, numbers, false, false, [](int, const Matrix&) {});
  for (const std::int64_t number : pass.input.as<std::int64_t>()) {
    if (static_cast<std::size_t>(number) >= weight.rows)
      fail("embedding ", weight.label(), " has ", weight.rows, " rows, and was asked for row ", number);
  }
  return collect(pass, table.columns, false, [&](int member, const Matrix& part) {
    std::ranges::fill(part.span(), std::byte{});
    for (std::size_t look_up = 0; look_up < part.rows; ++look_up) {
      const std::size_t row = pass.rows_of(member, pass.input).as<std::int64_t>()[look_up] - first;
      if (row < table.rows) std::copy_n(table.row(row), table.row_bytes(), part.row(look_up));
    }
  });
}

Matrix SplitLayers::backward(const Pass& forward_pass, const Matrix& output_gradient, bool wants_input,
                             bool wants_weight, bool wants_bias, const Multiply& multiply) {
  Pass pass = forward_pass;
  const std::size_t parameter = pass.parameter;
  const plan::Weight& weight = worker_.model[parameter];
  const Matrix weights = worker_.now().shards.of(parameter);
  ++passes_;
  if (weight.kind == Kind::embedding) {
    if (wants_weight) record_embedding(pass, spread(pass, output_gradient, true, false, [](int, const Matrix&) {}));
    return {};
  }
  Matrix result;
  Matrix kept;
  if (worker_.now().plan.placements[parameter].choice == plan::Choice::rows) {
    if (wants_input) result = Matrix::allocate(pass.borders.back(), weights.columns, weights.dtype);
    kept = spread(pass, output_gradient, true, wants_weight, [&](int member, const Matrix& rows) {
      if (wants_input) multiply_into(multiply, rows, weights, false, pass.rows_of(member, result));
    });
    if (wants_weight) worker_.now().factors.send(parameter, kept);
    if (wants_input && !pass.input_is_shared) result = to_own(pass, result, weight.columns, true);
  } else {
    const Matrix shared = pass.output_is_shared ? output_gradient : to_shared(pass, output_gradient, true);
    if (wants_input) {
      result = collect(pass, weight.columns, true, [&](int member, const Matrix& part) {
        multiply_into(multiply, pass.rows_of(member, shared), weights, false, part);
      });
    }
    if (wants_weight) kept = copy_to_factors(pass, shared);
    if (wants_bias && pass.added_bias) record_bias(pass, shared);
  }
  if (wants_weight) {
    record(pass, parameter,
           [&](int member) { return kernels::Factors{pass.rows_of(member, kept), pass.rows_of(member, pass.input)}; });
  }
  return result;
}

Matrix SplitLayers::reserve(const Pass& pass, std::size_t rows, std::size_t columns, DType dtype) {
  auto room = worker_.now().factors.reserve(rows, columns, dtype);
  if (!room) {
    fail("split layers keep their inputs and output gradients until step(), and with ",
         worker_.model[pass.parameter].label(), " those pass the limit of ",
         std::max(FactorBuffer::kLeastCapacity, worker_.arena.bytes()) / kMiB, " MiB or ", FactorBuffer::kMaxEntries,
         " entries; take fewer passes in a step, and evaluate without gradients");
  }
  return std::move(*room);
}

Matrix SplitLayers::copy_to_factors(const Pass& pass, const Matrix& matrix) {
  Matrix copy = reserve(pass, matrix.rows, matrix.columns, matrix.dtype);
  std::ranges::copy(matrix.span(), copy.data);
  worker_.now().factors.send(pass.parameter, copy);
  return copy;
}

void SplitLayers::record(const Pass& pass, std::size_t parameter,
                         const std::function<kernels::Factors(int member)>& factors_of) {
  FactorBuffer& factors = worker_.now().factors;
  factors.open_pass(parameter, passes_);
  for (int member = 0; member < lines_[pass.axis].size(); ++member) {
    auto [left, right, weight] = factors_of(member);
    factors.hold(parameter, worker_.now().holding(parameter).line[member], passes_, std::move(left), std::move(right));
  }
  gradients_.recorded(parameter);
}

// A bias is a weight whose input is always 1, so the sum of a member's rows can stand for them.
void SplitLayers::record_bias(const Pass& pass, const Matrix& output_gradient) {
  const DType dtype = output_gradient.dtype;
  const Matrix sums = Matrix::allocate(pass.borders.size() - 1, output_gradient.columns, dtype);
  std::ranges::fill(sums.span(), std::byte{});
  for (std::size_t member = 0; member < sums.rows; ++member) {
    for (std::size_t row = pass.borders[member]; row < pass.borders[member + 1]; ++row) {
      kernels::reduce(dtype, Op::sum, sums.row(member), output_gradient.row(row), sums.columns);
    }
  }
  const Matrix one = Matrix::allocate(1, 1, dtype);
  dtype == DType::float64 ? void(one.as<double>()[0] = 1) : void(one.as<float>()[0] = 1);
  const Matrix left = copy_to_factors(pass, sums);
  const Matrix right = copy_to_factors(pass, one);
  record(pass, bias_of(pass.parameter).value_or(0),
         [&](int member) { return kernels::Factors{left.slice(member, 1), right}; });
}

void SplitLayers::record_embedding(const Pass& pass, const Matrix& output_gradient) {
  const Block block = worker_.now().holding(pass.parameter).block(worker_.group.rank());
  record(pass, pass.parameter, [&](int member) {
    const TouchedRows touched(pass.rows_of(member, pass.input), block, worker_.model[pass.parameter].padding);
    kernels::Factors term{reserve(pass, touched.count(), 1, DType::int64),
                          reserve(pass, touched.count(), block.columns, output_gradient.dtype)};
    touched.sum(pass.rows_of(member, output_gradient), term);
    worker_.now().factors.send(pass.parameter, term.left);
    worker_.now().factors.send(pass.parameter, term.right);
    return term;
  });
}

}  // namespace covey
