#pragma once

#include "server/remote.h"
#include "state/optimizer_state.h"

namespace covey {

/// An optimizer's state that servers keep. Any worker may read it, but only the worker in seat 0 writes it.
class ServerState final : public OptimizerState {
 public:
  ServerState(const Arena& arena, server::Remote& remote) : OptimizerState(arena), remote_(remote) {}

  void read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const override;
  void write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) override;
  [[nodiscard]] std::int64_t updates(std::size_t parameter) const override;
  void set_updates(std::size_t parameter, std::int64_t count) override;

  /// Until this call the state is all zeros, so writing zeros needs no round trip.
  void begin_use() { blank_ = false; }

 private:
  /// Calls `body(chunk, its part of whole)` for each chunk, and waits for the answers to the requests that it makes.
  template <class Byte, class Body>
  void for_each_chunk(std::size_t parameter, std::span<Byte> whole, Body body) const;

  server::Remote& remote_;
  bool blank_ = true;
};

}  // namespace covey
