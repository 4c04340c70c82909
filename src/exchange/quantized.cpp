// Quantization to `bfloat16` or `int8`. It applies to gradients on their way to the owners, and to the weights' changes
// on their way back.
#include "base/parallel.h"
#include "exchange/compression.h"
#include "kernels/codec.h"

namespace covey {
namespace {

std::size_t count_of(const Piece& piece) { return piece.bytes / sizeof(float); }
float* floats(std::byte* memory) { return reinterpret_cast<float*>(memory); }

// Error feedback: each sender keeps its rounding error as a residual, and adds it to what it sends next.
// Owners sum in float32.
class QuantizedExchange final : public Exchange {
 public:
  explicit QuantizedExchange(ExchangeContext context)
      : Exchange(std::move(context)),
        codec_(context_.options.compression),
        communicator_(*context_.group.communicator()),
        residuals_(net::Memory::make_private(context_.arena.bytes(), context_.arena.is_sparse())),
        changes_(net::Memory::make_private(context_.arena.bytes(), context_.arena.is_sparse())),
        scratches_(context_.threads) {
    communicator_.engine().with_router([&](net::Router& router) { router.open_window(context_.id, changes_); });
  }
  ~QuantizedExchange() override {
    communicator_.engine().with_router([&](net::Router& router) { router.close_window(context_.id); });
  }

  void send(std::size_t parameter) override {
    for_others_pieces(parameter, [&](const Piece& piece, float* sum) {
      const float* const gradient = in_arena(Arena::gradients, piece);
      std::transform(gradient, gradient + count_of(piece), residual_of(piece), sum, std::plus<>());
      kernels::encode(codec_, sum, count_of(piece), context_.inbox.draft(piece));
      context_.inbox.post(piece, {context_.inbox.draft(piece), kernels::encoded_bytes(codec_, count_of(piece))});
    });
  }

  void commit(const Contributions& from, bool overwrites) override {
    if (!from.feeds_back) return;
    for (const std::size_t parameter : context_.parameters) {
      if (!from.has_in_arena(rank_, parameter)) continue;
      for_others_pieces(parameter, [&](const Piece& piece, float* sent) {
        kernels::decode(codec_, context_.inbox.draft(piece), count_of(piece), sent);
        const float* const gradient = in_arena(Arena::gradients, piece);
        float* const residual = residual_of(piece);
        for (std::size_t i = 0, count = count_of(piece); i < count; ++i)
          residual[i] = gradient[i] + residual[i] - sent[i];
      });
    }
    if (overwrites) context_.group.barrier();  // Every worker must have read its own gradients first.
  }

  void add_terms(const Contributions& from, std::size_t parameter, const Piece& piece, Scratch& scratch) override {
    for (int rank = 0; rank < std::ssize(from.weights); ++rank) {
      if (!from.has_in_arena(rank, parameter)) continue;
      std::byte* const values = rank == rank_ ? context_.arena.data(Arena::gradients) + piece.offset
                                              : scratch.room(kFirstSender + rank, piece);
      if (rank != rank_) kernels::decode(codec_, context_.inbox.received(rank, piece), count_of(piece), floats(values));
      scratch.terms.push_back({values, from.weights[rank]});
    }
  }

  // The owner takes the same lossy change as the others will, so all keep the same bits.
  void update(std::size_t /*parameter*/, const Piece& piece, const Rule& rule, const kernels::Gradient& gradient,
              kernels::Weights weights, Scratch& scratch) override {
    const std::size_t count = count_of(piece);
    float* const values = floats(weights.own);
    float* const old = floats(scratch.room(kOldWeights, piece));
    float* const change = floats(scratch.room(kChange, piece));
    float* const residual = residual_of(piece);
    std::copy_n(values, count, old);
    kernels::update(rule, gradient, weights);
    const std::span encoded(changes_->data() + piece.offset, kernels::encoded_bytes(codec_, count));
    for (std::size_t i = 0; i < count; ++i) residual[i] += values[i] - old[i];
    kernels::encode(codec_, residual, count, encoded.data());
    kernels::decode(codec_, encoded.data(), count, change);
    std::transform(old, old + count, change, values, std::plus<>());
    std::transform(residual, residual + count, change, residual, std::minus<>());
    communicator_.engine().with_router([&](net::Router& router) {
      for (int rank = 0; rank < communicator_.size(); ++rank) {
        if (rank != rank_) router.put(communicator_.job_rank(rank), context_.id, piece.offset, encoded);
      }
    });
  }

  void receive(std::size_t parameter) override {
    for_others_pieces(parameter, [&](const Piece& piece, float* change) {
      kernels::decode(codec_, changes_->data() + piece.offset, count_of(piece), change);
      float* const weights = in_arena(Arena::weights, piece);
      std::transform(weights, weights + count_of(piece), change, weights, std::plus<>());
    });
  }

  void reset() override { residuals_ = net::Memory::make_private(context_.arena.bytes(), context_.arena.is_sparse()); }

 private:
  enum Room : std::uint8_t { kOldWeights = 1, kChange, kFirstSender };

  [[nodiscard]] float* residual_of(const Piece& piece) const { return floats(residuals_->data() + piece.offset); }
  [[nodiscard]] float* in_arena(Arena::Half half, const Piece& piece) const {
    return floats(context_.arena.data(half) + piece.offset);
  }

  // Calls `body(piece, room for its values)` for each piece that another worker owns.
  template <class Body>
  void for_others_pieces(std::size_t parameter, Body body) {
    const std::vector<Piece>& pieces = context_.pieces.of_parameter[parameter];
    const std::size_t threads = threads_for(context_.arena.parameter(parameter).bytes(), context_.threads);
    in_parallel(threads, pieces.size(), [&](std::size_t thread, std::size_t index) {
      if (pieces[index].owner != rank_) body(pieces[index], floats(scratches_[thread].room(0, pieces[index])));
    });
  }

  Compression codec_;
  Communicator& communicator_;
  std::shared_ptr<net::Memory> residuals_;  // Of weights where this rank is the owner, and of gradients elsewhere.
  std::shared_ptr<net::Memory> changes_;
  std::vector<Scratch> scratches_;  // By thread.
};

}  // namespace

std::optional<plan::Compressed> cost_of_quantized(const Tensor& parameter, const TrainingOptions& options) {
  constexpr double kSecondsPerWeight = 2e-9;
  return plan::Compressed{.bytes = static_cast<double>(kernels::encoded_bytes(options.compression, parameter.count())),
                          .seconds = static_cast<double>(parameter.count()) * kSecondsPerWeight,
                          .copies = 3};
}

std::unique_ptr<Exchange> make_quantized(ExchangeContext context) {
  return std::make_unique<QuantizedExchange>(std::move(context));
}

}  // namespace covey
