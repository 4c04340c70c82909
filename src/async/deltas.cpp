#include "async/deltas.h"

#include <cstring>

#include "kernels/codec.h"
#include "kernels/reduce.h"

namespace covey {

server::Message pack_difference(const server::Chunk& chunk, const std::byte* from, const std::byte* to, double scale) {
  // They are compared first, since a constant such as a mask may be infinite, and its difference would be NaN.
  if (scale == 0 || std::memcmp(from, to, chunk.bytes) == 0) return server::Chunk::zeros();
  return chunk.pack_gradient(std::array{kernels::Term{from, scale}, kernels::Term{to, -scale}});
}

std::vector<Rule> outer_rules(std::size_t tensors, double lr, double momentum) {
  return {tensors, Rule(SGD{.lr = lr, .momentum = momentum, .nesterov = momentum > 0})};
}

void Deltas::snapshot(std::size_t index) {
  const server::Chunk& chunk = chunks_[index];
  std::copy_n(weights_ + chunk.offset, chunk.bytes, snapshots_->data() + chunk.offset);
}

server::Message Deltas::change(std::size_t index, double scale) const {
  const server::Chunk& chunk = chunks_[index];
  return pack_difference(chunk, mirror_.data + chunk.offset, snapshots_->data() + chunk.offset, scale);
}

server::Message Deltas::encoded_change(std::size_t index, Compression codec) {
  const server::Chunk& chunk = chunks_[index];
  server::Message exact = change(index);
  if (codec == Compression::none || chunk.dtype != DType::float32 ||
      exact.text().size() <= kernels::encoded_bytes(codec, chunk.count()))
    return exact;
  std::byte* const residual = residuals_->data() + chunk.offset;
  kernels::reduce(chunk.dtype, Op::sum, residual, chunk.unpack_gradient(exact).data, chunk.count());
  return chunk.pack_encoded(codec, reinterpret_cast<float*>(residual));
}

void Deltas::merge(std::size_t chunk) { set_weights(chunks_[chunk], mirror_.data, snapshots_->data(), 1); }

void Deltas::rebase(std::size_t index) {
  const server::Chunk& chunk = chunks_[index];
  std::copy_n(mirror_.data + chunk.offset, chunk.bytes, snapshots_->data() + chunk.offset);
}

void Deltas::scale_gains(std::size_t chunk, bool since_snapshot, double factor) {
  const std::byte* const since = since_snapshot ? snapshots_->data() : mirror_.data;
  set_weights(chunks_[chunk], since, since, factor);
}

// weights = factor * (weights - since) + base
void Deltas::set_weights(const server::Chunk& chunk, const std::byte* base, const std::byte* since, double factor) {
  std::byte* const weights = weights_ + chunk.offset;
  if (std::memcmp(weights, since + chunk.offset, chunk.bytes) == 0) {
    std::copy_n(base + chunk.offset, chunk.bytes, weights);
    return;
  }
  const std::array terms = {kernels::Term{weights, factor}, kernels::Term{since + chunk.offset, -factor},
                            kernels::Term{base + chunk.offset, 1}};
  kernels::combine({chunk.dtype, chunk.count(), Op::sum, terms}, std::array{weights});
}

}  // namespace covey
