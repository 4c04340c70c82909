#pragma once

#include "kernels/update.h"
#include "net/memory.h"
#include "server/chunks.h"

namespace covey::server {

/// One server's chunks of a model: their values, their optimizer state, and which rows changed when.
class Shard {
 public:
  /// With a `codec`, float32 values change only by what it can encode, so that workers can follow them exactly. The
  /// rest of a change waits for the next update.
  Shard(const Chunks& chunks, int server, Compression codec = Compression::none);

  /// A gradient with no terms is all zeros.
  void update(std::size_t index, const Rule& rule, kernels::Gradient gradient);
  /// Returns what has changed since that version.
  [[nodiscard]] Message changes(std::size_t chunk, std::int64_t version) const;
  /// Returns the version of values that have that checksum, or else `version`.
  [[nodiscard]] std::int64_t version_with(std::size_t chunk, std::uint32_t sum, std::int64_t version) const;
  [[nodiscard]] Message read(std::size_t chunk, std::uint16_t slot) const;
  /// An empty body stands for zeros. Returns the chunk's version.
  std::int64_t store(const Message& request);

 private:
  struct Kept {
    std::size_t offset = 0;
    std::size_t state_offset = 0;
    std::int64_t updates = 0;
    std::int64_t version = 0;
    std::vector<std::int64_t> row_versions;
    std::vector<float> residual;
    std::optional<Message> change;  // It leads to this version from the one before, if that update was encoded.
  };

  [[nodiscard]] std::span<std::byte> place(std::size_t chunk, std::uint16_t slot) const;

  Message round_change(std::size_t index);

  const Chunks& chunks_;
  Compression codec_;
  std::vector<Kept> kept_;
  std::shared_ptr<net::Memory> values_;
  std::array<std::shared_ptr<net::Memory>, kStateSlots> state_;
  Matrix zeros_;
  Matrix before_;
};

}  // namespace covey::server
