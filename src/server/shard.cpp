#include "server/shard.h"

#include "base/bytes.h"
#include "base/digest.h"

namespace covey::server {
namespace {

std::size_t state_bytes(const Chunk& chunk) { return chunk.count() * size_of(kernels::state_dtype(chunk.dtype)); }

bool ignores_zeros(const Rule& rule) {
  return rule.weight_decay == 0 &&
         (rule.kind == Rule::Kind::adagrad || (rule.kind == Rule::Kind::sgd && rule.momentum == 0));
}

}  // namespace

Shard::Shard(const Chunks& chunks, int server, Compression codec)
    : chunks_(chunks),
      codec_(codec),
      kept_(chunks.size()),
      zeros_(Matrix::allocate(1, kMaxChunkBytes, DType::uint8)),
      before_(Matrix::allocate(1, kMaxChunkBytes, DType::uint8)) {
  std::ranges::fill(zeros_.span(), std::byte{});
  std::size_t bytes = 0;
  std::size_t of_state = 0;
  std::size_t used = 0;
  for (std::size_t index = 0; index < chunks.size(); ++index) {
    if (chunks[index].server != server) continue;
    kept_[index] = {
        .offset = bytes, .state_offset = of_state, .row_versions = std::vector<std::int64_t>(chunks[index].rows())};
    bytes += chunks[index].bytes;
    used += chunks[index].is_dormant ? 0 : chunks[index].bytes;
    of_state += state_bytes(chunks[index]);
  }
  if (const double room = net::available_memory(1); static_cast<double>(used) > room)
    fail("a model whose share of ", used / kMiB, " MiB is more than this server's memory; add servers");
  values_ = net::Memory::make_private(bytes, used < bytes);
  for (auto& slot : state_) slot = net::Memory::make_private(of_state, used < bytes);
}

std::span<std::byte> Shard::place(std::size_t chunk, std::uint16_t slot) const {
  if (slot == kValues) return {values_->data() + kept_[chunk].offset, chunks_[chunk].bytes};
  if (slot >= kStateSlots) fail("a request for a slot that does not exist");
  return {state_[slot]->data() + kept_[chunk].state_offset, state_bytes(chunks_[chunk])};
}

void Shard::update(std::size_t index, const Rule& rule, kernels::Gradient gradient) {
  if (rule.kind == Rule::Kind::none) return;
  const Chunk& chunk = chunks_[index];
  Kept& kept = kept_[index];
  const bool is_zero = gradient.terms.empty();
  if (++kept.updates > 1 && is_zero && ignores_zeros(rule)) return;
  const std::array nothing = {kernels::Term{zeros_.data, 1}};
  if (is_zero) gradient.terms = nothing;
  kernels::Weights weights{.own = place(index, kValues).data(), .step = kept.updates};
  for (std::uint16_t slot = 0; slot < kStateSlots; ++slot) weights.state[slot] = place(index, slot).data();
  const bool encodes = codec_ != Compression::none && chunk.dtype == DType::float32;
  const bool compares = encodes || is_zero || chunk.rows() > 0;
  if (compares) std::copy_n(weights.own, chunk.bytes, before_.data);
  kernels::update(rule, gradient, weights);
  const auto has_changed = [&](std::size_t first, std::size_t bytes) {
    return std::memcmp(weights.own + first, before_.data + first, bytes) != 0;
  };
  if (compares && !has_changed(0, chunk.bytes)) return;
  ++kept.version;
  if (encodes) kept.change = round_change(index);
  for (std::size_t row = 0; row < chunk.rows(); ++row) {
    if (has_changed(row * chunk.row_bytes, chunk.row_bytes)) kept.row_versions[row] = kept.version;
  }
}

// Replaces the change that an update has just made with its encoded form.
Message Shard::round_change(std::size_t index) {
  const Chunk& chunk = chunks_[index];
  std::byte* const values = place(index, kValues).data();
  const auto* const after = reinterpret_cast<const float*>(values);
  const auto* const before = reinterpret_cast<const float*>(before_.data);
  std::vector<float>& residual = kept_[index].residual;
  residual.resize(chunk.count());
  for (std::size_t i = 0; i < residual.size(); ++i) residual[i] += after[i] - before[i];
  Message change = chunk.pack_encoded(codec_, residual.data());
  std::copy_n(before_.data, chunk.bytes, values);
  chunk.unpack(change, values);
  return change;
}

Message Shard::changes(std::size_t chunk, std::int64_t version) const {
  const Kept& kept = kept_[chunk];
  Message message;
  const bool is_dormant = chunks_[chunk].is_dormant && kept.version == kUnstored;
  if (version != kWantsNothing && version != kept.version && !is_dormant) {
    message = chunks_[chunk].pack(place(chunk, kValues).data(),
                                  [&](std::size_t row) { return kept.row_versions[row] > version; });
    if (kept.change && version == kept.version - 1 && kept.change->text().size() < message.text().size())
      message = *kept.change;
  }
  message.head.number = kept.version;
  return message;
}

std::int64_t Shard::version_with(std::size_t chunk, std::uint32_t sum, std::int64_t version) const {
  return checksum(as_text(place(chunk, kValues))) == sum ? kept_[chunk].version : version;
}

Message Shard::read(std::size_t chunk, std::uint16_t slot) const {
  Message message{{.number = kept_[chunk].updates}};
  return slot == kUpdates ? message : message.with_text(as_text(place(chunk, slot)));
}

std::int64_t Shard::store(const Message& request) {
  Kept& kept = kept_[request.head.chunk];
  if (request.head.slot == kUpdates) {
    kept.updates = std::clamp<std::int64_t>(request.head.number, 0, std::numeric_limits<std::int64_t>::max() / 2);
    return kept.version;
  }
  if (request.head.slot == kValues && request.head.number == kIfUnstored && kept.version != kUnstored)
    return kept.version;
  const std::span<std::byte> to = place(request.head.chunk, request.head.slot);
  const std::span<const std::byte> from = request.body.span();
  if (from.size() > to.size()) fail(from.size(), " bytes to store where ", to.size(), " fit");
  std::ranges::copy(from, to.begin());
  // Zeros are written only if needed, so that untouched pages take no memory.
  if (const auto rest = to.subspan(from.size()); !all_zero(rest)) std::ranges::fill(rest, std::byte{});
  if (request.head.slot != kValues) return kept.version;
  std::ranges::fill(kept.row_versions, ++kept.version);
  kept.residual.clear();
  kept.change.reset();
  return kept.version;
}

}  // namespace covey::server
