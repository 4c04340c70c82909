// PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a gradient travels as the two thin factors of a low-rank
// approximation.
//
// Each worker adds its weighted gradient to its residual, which gives its matrix M. One step of power iteration
// follows, on the sum of all workers' M, which nobody ever holds:
//
//   left  = the sum of M * start, made orthonormal      (`start` is the last step's right factor: the warm start)
//   right = the sum of left * M
//
// Every worker then updates the whole parameter from the product of left and right, and keeps as its residual what its
// own part of that product leaves of M: this is error feedback. Both sums are linear, so the result does not depend on
// how the batch was divided.
#include <deque>

#include "base/bytes.h"
#include "base/parallel.h"
#include "exchange/compression.h"
#include "kernels/low_rank.h"
#include "kernels/reduce.h"

namespace covey {
namespace {

std::size_t rank_of(const TrainingOptions& options) {
  constexpr std::int64_t kDefaultRank = 8;
  return options.compression_rank.value_or(kDefaultRank);
}

class PowerSgd final : public Exchange {
 public:
  explicit PowerSgd(ExchangeContext context) : Exchange(std::move(context)), vectors_(rank_of(context_.options)) {
    PowerSgd::reset();
  }

  // Nothing can be sent before the factor on each worker's gradient is known.
  void send(std::size_t /*parameter*/) override {}

  // Each bucket travels while the next is computed, and the last right factors travel during the update.
  void commit(const Contributions& from, bool /*overwrites*/) override {
    fill_buckets(from);
    for (Bucket& bucket : buckets_) {
      for (const std::size_t parameter : bucket.parameters) compute_left(from, parameter);
      bucket.sum = all_reduce(bucket.lefts);
    }
    for (Bucket& bucket : buckets_) {
      bucket.sum.wait();
      for (const std::size_t parameter : bucket.parameters) compute_right(from, parameter);
      bucket.sum = all_reduce(bucket.rights);
    }
    if (from.source) send_whole_if_inexact(*from.source);
  }

  void prepare(const Contributions& /*from*/, std::size_t parameter, bool /*comes_again*/) override {
    const State& state = states_[parameter];
    buckets_[state.bucket].sum.wait();
    product_.emplace(std::vector{kernels::Factors{state.left, state.right}}, state.right.columns, state.right.dtype,
                     context_.fuses);
  }

  void add_terms(const Contributions& /*from*/, std::size_t parameter, const Piece& piece, Scratch& scratch) override {
    if (states_[parameter].is_whole)
      return scratch.terms.push_back({context_.arena.data(Arena::gradients) + piece.offset, 1});
    const Matrix& right = states_[parameter].right;
    const Matrix rows{scratch.room(1, piece), piece.rows, right.columns, right.dtype};
    if (product_) product_->compute(piece.first_row, rows);
    scratch.terms.push_back({rows.data, 1});
  }

  void reset() override {
    residuals_ = net::Memory::make_private(context_.arena.bytes(), context_.arena.is_sparse());
    states_.assign(context_.arena.size(), {});
  }

 private:
  struct State {
    Matrix left;  // These two point into the parameter's bucket.
    Matrix right;
    std::size_t bucket = 0;
    bool is_whole = false;  // The arena holds this step's gradient, in place of the factors.
    Matrix start;
    // This worker's part of the last product. The next pass over the residual subtracts it, which saves a pass.
    Matrix sent_left;
    Matrix sent_right;
  };

  // The factors of neighbouring parameters, which share an all-reduce.
  struct Bucket {
    std::vector<std::size_t> parameters;
    DType dtype = DType::float32;
    std::size_t rows = 0;  // These two are sums over the bucket's parameters.
    std::size_t columns = 0;
    Matrix lefts;
    Matrix rights;
    Work sum;
  };

  [[nodiscard]] Matrix matrix_in(std::byte* memory, std::size_t parameter) const {
    return context_.pieces.holdings[parameter].whole(memory + context_.arena.offsets()[parameter],
                                                     context_.arena.parameter(parameter).dtype);
  }
  [[nodiscard]] Matrix gradient_of(std::size_t parameter) const {
    return matrix_in(context_.arena.data(Arena::gradients), parameter);
  }
  [[nodiscard]] Work all_reduce(const Matrix& factors) const {
    return context_.group.all_reduce_async({factors.data, factors.count(), factors.dtype});
  }

  void fill_buckets(const Contributions& from) {
    constexpr std::size_t kBucketValues = 64 * kKiB;
    for (Bucket& bucket : buckets_) bucket.sum.wait();
    buckets_.clear();
    for (const std::size_t parameter : context_.parameters) {
      if (!from.is_used(parameter)) continue;
      const Matrix gradient = gradient_of(parameter);
      if (buckets_.empty() || buckets_.back().dtype != gradient.dtype ||
          (buckets_.back().rows + buckets_.back().columns) * vectors_ >= kBucketValues)
        buckets_.emplace_back().dtype = gradient.dtype;
      buckets_.back().parameters.push_back(parameter);
      buckets_.back().rows += gradient.rows;
      buckets_.back().columns += gradient.columns;
      states_[parameter].bucket = buckets_.size() - 1;
      states_[parameter].is_whole = false;
    }
    for (Bucket& bucket : buckets_) {
      bucket.lefts = Matrix::allocate(bucket.rows, vectors_, bucket.dtype);
      bucket.rights = Matrix::allocate(bucket.columns, vectors_, bucket.dtype);
      const auto take = [&](const Matrix& all, std::size_t& taken, std::size_t length) {
        return Matrix{all.row(std::exchange(taken, taken + length)), vectors_, length, all.dtype, all.keeper};
      };
      for (std::size_t rows = 0, columns = 0; const std::size_t parameter : bucket.parameters) {
        states_[parameter].left = take(bucket.lefts, rows, gradient_of(parameter).rows);
        states_[parameter].right = take(bucket.rights, columns, gradient_of(parameter).columns);
      }
    }
  }

  // A vector that the last step did not need, or that does not exist yet, starts from noise that all workers share.
  void prepare_start(State& state, std::size_t parameter) const {
    if (!state.start.keeper) state.start = kernels::noise(vectors_, state.right.columns, state.right.dtype, parameter);
    kernels::orthonormalise(state.start);
    for (std::size_t vector = 0; vector < vectors_; ++vector) {
      const Matrix row = state.start.slice(vector, 1);
      if (all_zero(row.span()))
        std::ranges::copy(kernels::noise(1, row.columns, row.dtype, mix(parameter, vector)).span(), row.data);
    }
  }

  // Without error feedback, M is the weighted gradient alone, and nothing is kept.
  void compute_left(const Contributions& from, std::size_t parameter) {
    State& state = states_[parameter];
    const bool counts = from.has_in_arena(rank_, parameter);
    const Matrix gradient = gradient_of(parameter);
    const Matrix residual = matrix_in(residuals_->data(), parameter);
    prepare_start(state, parameter);
    if (!from.feeds_back && !counts) return void(std::ranges::fill(state.left.span(), std::byte{}));
    // A block stays in the cache for all three passes.
    const std::size_t block = std::max<std::size_t>(1, kParallelBytes / 4 / gradient.row_bytes());
    in_blocks(threads_of(gradient), gradient.rows, block, [&](std::size_t first, std::size_t count) {
      if (!from.feeds_back)
        return kernels::project_rows(gradient.slice(first, count), first, state.start, from.weights[rank_], state.left);
      const Matrix rows = residual.slice(first, count);
      if (counts) kernels::add_rows(rows, gradient.slice(first, count), from.weights[rank_]);
      if (state.sent_left.keeper) kernels::subtract_low_rank(rows, first, state.sent_left, state.sent_right);
      kernels::project_rows(rows, first, state.start, 1, state.left);
    });
  }

  void compute_right(const Contributions& from, std::size_t parameter) {
    constexpr std::size_t kFewestColumns = 64;
    constexpr std::size_t kMostColumns = 4096;
    State& state = states_[parameter];
    kernels::orthonormalise(state.left);
    if (!from.feeds_back && !from.has_in_arena(rank_, parameter))
      return void(std::ranges::fill(state.right.span(), std::byte{}));
    const Matrix matrix = from.feeds_back ? matrix_in(residuals_->data(), parameter) : gradient_of(parameter);
    const std::size_t threads = threads_of(matrix);
    const std::size_t block = std::min(round_up(ceil_div(matrix.columns, threads), kFewestColumns), kMostColumns);
    in_blocks(threads, matrix.columns, block, [&](std::size_t first, std::size_t count) {
      kernels::project_columns(matrix, first, count, state.left, from.feeds_back ? 1 : from.weights[rank_],
                               state.right);
    });
    if (!from.feeds_back) return;
    state.sent_left = state.left;
    state.sent_right = Matrix::allocate(vectors_, matrix.columns, matrix.dtype);
    std::ranges::copy(state.right.span(), state.sent_right.data);
    state.start = state.right;
  }

  // A combined gradient that the loop has only scaled, as clipping by norm does, still has a low rank. One that it has
  // changed otherwise must not be approximated again, since no residual would keep what is lost.
  void send_whole_if_inexact(int source) {
    for (Bucket& bucket : buckets_) bucket.sum.wait();
    std::vector<std::uint8_t> is_whole(states_.size());
    for (const Bucket& bucket : buckets_) {
      for (const std::size_t parameter : bucket.parameters)
        is_whole[parameter] = rank_ == source && !is_exact(parameter);
    }
    context_.group.broadcast(is_whole, source);
    for (const std::size_t parameter : context_.parameters) {
      states_[parameter].is_whole = is_whole[parameter] != 0;
      if (states_[parameter].is_whole) context_.group.broadcast(gradient_of(parameter).span(), source);
    }
  }

  [[nodiscard]] bool is_exact(std::size_t parameter) const {
    const Matrix gradient = gradient_of(parameter);
    const Matrix error = Matrix::allocate(1, gradient.columns, gradient.dtype);
    double squares = 0;
    for (std::size_t row = 0; row < gradient.rows; ++row) {
      std::copy_n(gradient.row(row), gradient.row_bytes(), error.data);
      kernels::subtract_low_rank(error, row, states_[parameter].left, states_[parameter].right);
      squares += kernels::sum_of_squares(error.dtype, error.data, error.count());
    }
    const double rounding = gradient.dtype == DType::float64 ? 1e-20 : 1e-10;
    return squares <= rounding * kernels::sum_of_squares(gradient.dtype, gradient.data, gradient.count());
  }

  [[nodiscard]] std::size_t threads_of(const Matrix& matrix) const {
    return threads_for(matrix.span().size(), context_.threads);
  }

  std::size_t vectors_;  // The rank of the approximation; `rank_` is this worker's number.
  std::shared_ptr<net::Memory> residuals_;
  std::vector<State> states_;  // By parameter.
  std::deque<Bucket> buckets_;
  std::optional<kernels::Product> product_;
};

}  // namespace

// The matrix has a row for each index of the dimension that is outermost in memory.
std::optional<plan::Compressed> cost_of_powersgd(const Tensor& parameter, const TrainingOptions& options) {
  if (parameter.count() == 0) return std::nullopt;
  std::size_t rows = 1;
  for (std::size_t axis = 0, widest = 0; axis < parameter.shape.size(); ++axis) {
    const std::size_t stride = parameter.strides.empty() ? parameter.shape.size() - axis : parameter.strides[axis];
    if (parameter.shape[axis] == 1 || stride <= widest) continue;
    widest = stride;
    rows = parameter.shape[axis];
  }
  const std::size_t values = (rows + parameter.count() / rows) * rank_of(options);
  if (2 * values > parameter.count()) return std::nullopt;
  constexpr double kSecondsPerWeight = 1e-9;
  constexpr double kSecondsPerWeightAndVector = 0.15e-9;
  return plan::Compressed{
      .bytes = static_cast<double>(values * size_of(parameter.dtype)),
      .seconds = static_cast<double>(parameter.count()) *
                 (kSecondsPerWeight + kSecondsPerWeightAndVector * static_cast<double>(rank_of(options))),
      .copies = 1,
      .mirrored_rows = rows,
      .label = "powersgd"};
}

std::unique_ptr<Exchange> make_powersgd(ExchangeContext context) {
  return std::make_unique<PowerSgd>(std::move(context));
}

}  // namespace covey
