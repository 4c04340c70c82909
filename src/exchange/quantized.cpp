#include "exchange/quantized.h"

#include "kernels/codec.h"

namespace covey {
namespace {

std::size_t count_of(const Piece& piece) { return piece.bytes / sizeof(float); }
float* floats(std::byte* memory, const Piece& piece) { return reinterpret_cast<float*>(memory + piece.offset); }

}  // namespace

CompressedExchange::CompressedExchange(Compression form, std::uint64_t id, const Arena& arena, const Pieces& pieces,
                                       const GradientInbox& mail)
    : form_(form),
      id_(id),
      communicator_(*mail.communicator()),
      arena_(arena),
      pieces_(pieces),
      mail_(mail),
      residuals_(net::Memory::make_private(arena.bytes())),
      changes_(net::Memory::make_private(arena.bytes())),
      rooms_(net::Memory::make_private(communicator_.size() * kMaxSliceBytes)) {
  communicator_.engine().with_router([&](net::Router& router) { router.open_window(id_, changes_); });
}

CompressedExchange::~CompressedExchange() {
  communicator_.engine().with_router([&](net::Router& router) { router.close_window(id_); });
}

float* CompressedExchange::error_of(const Piece& piece) const { return floats(residuals_->data(), piece); }
float* CompressedExchange::room(int rank) const {
  return reinterpret_cast<float*>(rooms_->data() + rank * kMaxSliceBytes);
}

void CompressedExchange::offer(std::size_t parameter) {
  float* const sum = room(communicator_.rank());
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner == communicator_.rank()) continue;
    const float* gradient = floats(arena_.data(Arena::gradients), piece);
    std::transform(gradient, gradient + count_of(piece), error_of(piece), sum, std::plus<>());
    kernels::encode(form_, sum, count_of(piece), mail_.draft(piece));
    mail_.post(piece, {mail_.draft(piece), kernels::encoded_bytes(form_, count_of(piece))});
  }
}

const std::byte* CompressedExchange::offered(int rank, std::size_t /*parameter*/, const Piece& piece) {
  if (rank == communicator_.rank()) return arena_.data(Arena::gradients) + piece.offset;
  kernels::decode(form_, mail_.received(rank, piece), count_of(piece), room(rank));
  return reinterpret_cast<std::byte*>(room(rank));
}

void CompressedExchange::commit(std::size_t parameter) {
  float* const sent = room(communicator_.rank());
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner == communicator_.rank()) continue;
    kernels::decode(form_, mail_.draft(piece), count_of(piece), sent);
    const float* gradient = floats(arena_.data(Arena::gradients), piece);
    float* error = error_of(piece);
    for (std::size_t i = 0, count = count_of(piece); i < count; ++i) error[i] = gradient[i] + error[i] - sent[i];
  }
}

void CompressedExchange::publish(const Piece& piece, const std::byte* before) {
  const std::size_t count = count_of(piece);
  const auto* old = reinterpret_cast<const float*>(before);
  float* const weights = floats(arena_.data(Arena::weights), piece);
  float* const error = error_of(piece);
  float* const change = room(communicator_.rank());
  const std::span encoded(changes_->data() + piece.offset, kernels::encoded_bytes(form_, count));
  for (std::size_t i = 0; i < count; ++i) error[i] += weights[i] - old[i];
  kernels::encode(form_, error, count, encoded.data());
  kernels::decode(form_, encoded.data(), count, change);
  std::transform(old, old + count, change, weights, std::plus<>());
  std::transform(error, error + count, change, error, std::minus<>());
  communicator_.engine().with_router([&](net::Router& router) {
    for (int rank = 0; rank < communicator_.size(); ++rank) {
      if (rank != piece.owner) router.put(communicator_.job_rank(rank), id_, piece.offset, encoded);
    }
  });
}

void CompressedExchange::take_changes(std::size_t parameter) {
  float* const change = room(communicator_.rank());
  for (const Piece& piece : pieces_.of_parameter[parameter]) {
    if (piece.owner == communicator_.rank()) continue;
    kernels::decode(form_, changes_->data() + piece.offset, count_of(piece), change);
    float* const weights = floats(arena_.data(Arena::weights), piece);
    std::transform(weights, weights + count_of(piece), change, weights, std::plus<>());
  }
}

}  // namespace covey
