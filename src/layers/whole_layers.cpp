#include "layers/whole_layers.h"

#include "base/parallel.h"
#include "base/text.h"
#include "kernels/reduce.h"
#include "layers/touched_rows.h"

namespace covey {

using Kind = plan::Weight::Kind;

bool WholeLayers::sends_factors(std::size_t parameter) const {
  const plan::Placement& placement = worker_.now().plan.placements.at(parameter);
  return plan::sends_factors(placement.choice) ||
         (placement.keeps_factors != 0 && worker_.now().holding(parameter).is_held_by(worker_.group.rank()));
}

bool WholeLayers::hurries_other_uses(std::size_t parameter) const {
  return sends_factors(parameter) && worker_.model[parameter].kind == Kind::embedding;
}

// Past the budget, the gradient itself is smaller than its factors. The budget is twice the gradient's size, since the
// last step's factors may still be there.
bool WholeLayers::is_within_budget(std::size_t parameter, std::size_t bytes) const {
  for (const kernels::Factors& term : worker_.now().factors.own_factors(parameter))
    bytes += term.left.span().size() + term.right.span().size();
  return bytes <= std::max(kMiB, 2 * worker_.arena.parameter(parameter).bytes());
}

Matrix WholeLayers::enter_linear(std::size_t parameter, const Matrix& input) {
  const plan::Weight& weight = worker_.model.at(parameter);
  if (weight.kind != Kind::linear) return {};
  worker_.observer.saw_input(parameter);
  if (!sends_factors(parameter) || input.dtype != weight.dtype || input.columns != weight.columns ||
      !is_within_budget(parameter, input.rows * (weight.rows + weight.columns) * size_of(weight.dtype))) {
    return {};
  }
  worker_.arrivals.wait_for_all();  // Until then, others may be reading what was last sent to them.
  const auto copy = worker_.now().factors.reserve(input.rows, input.columns, input.dtype);
  if (!copy) return {};
  std::ranges::copy(input.span(), copy->data);
  worker_.now().factors.send(parameter, *copy);
  return *copy;
}

WholeLayers::Outcome WholeLayers::leave_linear(std::size_t parameter, const Matrix& entered,
                                               const Matrix& output_gradient, bool passes_gradient_back) {
  const plan::Weight& weight = worker_.model.at(parameter);
  plan::Use& use = worker_.observer.use(parameter);
  if (weight.kind != Kind::linear) {
    use.used_elsewhere = true;
    return Outcome::declined;
  }
  use.rows += static_cast<double>(output_gradient.rows);
  use.calls += 1;
  if (watches() && !is_half(output_gradient.dtype)) use.work = kernels::relative_work(output_gradient);
  use.passes_gradient_back |= passes_gradient_back;
  if (!entered.keeper || output_gradient.dtype != weight.dtype) return Outcome::declined;
  const auto copy = worker_.now().factors.reserve(entered.rows, weight.rows, weight.dtype);
  if (!copy) return Outcome::declined;
  std::copy_n(output_gradient.data, copy->span().size(), copy->data);
  record(parameter, *copy, entered);
  return Outcome::factors;
}

WholeLayers::Outcome WholeLayers::leave_embedding(std::size_t parameter, const Matrix& input,
                                                  const Matrix& output_gradient, std::int64_t padding, bool adds) {
  const plan::Weight& weight = worker_.model.at(parameter);
  if (weight.kind != Kind::embedding) return Outcome::declined;
  const TouchedRows touched(input, {.rows = weight.rows}, padding);
  plan::Use& use = worker_.observer.use(parameter);
  use.rows += static_cast<double>(input.rows);
  use.touched += static_cast<double>(touched.count());
  use.calls += 1;
  if (sends_factors(parameter) && is_within_budget(parameter, touched.count() * output_gradient.row_bytes())) {
    FactorBuffer& factors = worker_.now().factors;
    const auto numbers = factors.reserve(touched.count(), 1, DType::int64);
    if (const auto sums = factors.reserve(touched.count(), weight.columns, weight.dtype); sums && numbers) {
      touched.sum(output_gradient, {*numbers, *sums});
      factors.send(parameter, *sums);
      record(parameter, *numbers, *sums);
      return Outcome::factors;
    }
  }
  const Matrix gradient = worker_.now().holding(parameter).whole(worker_.arena.gradient(parameter), weight.dtype);
  if (!adds) std::ranges::fill(gradient.span(), std::byte{});
  touched.add(output_gradient, gradient);
  return Outcome::written;
}

void WholeLayers::record(std::size_t parameter, const Matrix& left, const Matrix& right) {
  FactorBuffer& factors = worker_.now().factors;
  factors.send(parameter, left);
  factors.open_pass(parameter, ++passes_);
  factors.hold(parameter, worker_.group.rank(), passes_, left, right);
  gradients_.recorded(parameter);
}

void WholeLayers::fold(std::size_t parameter) {
  const Holding& holding = worker_.now().holding(parameter);
  worker_.observer.use(parameter).is_read = true;
  if (!gradients_.has_factors(parameter)) return;
  if (holding.is_split()) {
    fail("the gradient of ", worker_.model[parameter].name,
         " is spread over the workers, since its layer is split; call reduce_gradients() before step() to see it");
  }
  multiply_out(parameter);
  gradients_.changed(parameter);
}

void WholeLayers::fold_all() {
  for (std::size_t parameter = 0; parameter < worker_.arena.size(); ++parameter) {
    if (!gradients_.has_factors(parameter)) continue;
    multiply_out(parameter);
    gradients_.multiplied_out(parameter);
  }
}

void WholeLayers::multiply_out(std::size_t parameter) {
  const Holding& holding = worker_.now().holding(parameter);
  const DType dtype = worker_.model[parameter].dtype;
  const Matrix gradient = holding.whole(worker_.arena.gradient(parameter), dtype);
  const bool adds = gradients_.is_in_arena(parameter);
  const Matrix sum = adds ? Matrix::allocate(gradient.rows, gradient.columns, dtype) : gradient;
  const kernels::Product product(worker_.now().factors.own_factors(parameter), holding.columns, dtype, true);
  in_blocks(worker_.threads, sum.rows, 4 * kernels::kProductRows,
            [&](std::size_t first, std::size_t rows) { product.compute(first, sum.slice(first, rows)); });
  if (adds) kernels::reduce(dtype, Op::sum, gradient.data, sum.data, sum.count());
}

}  // namespace covey
