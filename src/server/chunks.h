#pragma once

#include <functional>
#include <vector>

#include "covey/training.h"
#include "kernels/update.h"
#include "server/protocol.h"

namespace covey::server {

struct Extent {
  DType dtype = DType::float32;
  std::size_t bytes = 0;
  std::size_t row_bytes = 0;  ///< It is set for an embedding, whose rows can travel one by one.
  bool is_dormant = false;    ///< The workers have its values, and the servers none until one of them stores some.
};

/// Chunks are small, so that the first sums are on their way back while most of a gradient has yet to leave.
constexpr std::size_t kMaxChunkBytes = 64 * kKiB;

/// Whole cache lines of one tensor, on one server.
struct Chunk {
  std::size_t tensor = 0;
  int server = 0;
  DType dtype = DType::float32;
  std::size_t offset = 0;  ///< Its position when the tensors are laid out as in an arena.
  std::size_t bytes = 0;
  std::size_t filled = 0;  ///< Its bytes without the padding after the tensor's end.
  std::size_t row_bytes = 0;
  bool is_dormant = false;  ///< At the start.

  [[nodiscard]] std::size_t count() const { return bytes / size_of(dtype); }
  [[nodiscard]] std::size_t rows() const { return row_bytes == 0 ? 0 : filled / row_bytes; }

  /// Packs the rows that are `wanted`, or the whole chunk if that is about as small.
  [[nodiscard]] Message pack(const std::byte* values, const std::function<bool(std::size_t row)>& wanted) const;
  /// These two leave out rows of zeros.
  [[nodiscard]] Message pack_gradient(const std::byte* values) const;
  [[nodiscard]] Message pack_gradient(std::span<const kernels::Term> sum) const;
  /// Error feedback: encodes the float32 values of `residual`, and leaves their rounding error there.
  [[nodiscard]] Message pack_encoded(Compression codec, float* residual) const;
  static Message zeros() { return {{.form = static_cast<std::uint8_t>(Form::rows)}}; }
  /// Overwrites what the message holds, and leaves the rest. An encoded change is added instead.
  void unpack(const Message& message, std::byte* values) const;
  /// Returns the dense gradient, or a matrix with no memory if it is all zeros.
  [[nodiscard]] Matrix unpack_gradient(const Message& message) const;
};

/// Returns `dense` for a compression that servers do not know.
Form form_of(Compression codec);
/// Returns `none` unless the message holds an encoded change.
Compression codec_of(const Message& message);

/// Deals tensors to servers in stripes. The servers' shares are equal to within a cache line or a few rows.
struct Chunks {
  Chunks(std::span<const Extent> tensors, int servers);

  [[nodiscard]] std::size_t size() const { return all.size(); }
  const Chunk& operator[](std::size_t index) const { return all[index]; }

  std::vector<Chunk> all;
  std::vector<std::size_t> first_of;  ///< Each tensor's first chunk, followed by the number of chunks.
  std::vector<std::size_t> shares;    ///< The bytes that each server holds.
  std::size_t bytes = 0;
};

}  // namespace covey::server
