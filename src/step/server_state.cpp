#include "step/server_state.h"

#include "base/bytes.h"

namespace covey {

template <class Byte, class Body>
void ServerState::for_each_chunk(std::size_t parameter, std::span<Byte> whole, Body body) const {
  const server::Chunks& chunks = remote_.chunks();
  const std::size_t widening = size_of(describe(parameter).dtype) / size_of(arena_.parameter(parameter).dtype);
  for (std::size_t chunk = chunks.first_of[parameter]; chunk < chunks.first_of[parameter + 1]; ++chunk) {
    const std::size_t first = (chunks[chunk].offset - arena_.offsets()[parameter]) * widening;
    body(chunk, whole.empty() ? whole : whole.subspan(first, chunks[chunk].filled * widening));
  }
  remote_.wait_for_pulls();
}

void ServerState::read(std::size_t parameter, std::size_t slot, std::span<std::byte> whole) const {
  check_fits(parameter, slot, whole.size());
  for_each_chunk(parameter, whole, [&](std::size_t chunk, std::span<std::byte> part) {
    remote_.pull(chunk, slot, [part](const server::Message& answer) {
      std::memcpy(part.data(), Reader(answer.text()).get_raw(part.size()).data(), part.size());
    });
  });
}

void ServerState::write(std::size_t parameter, std::size_t slot, std::span<const std::byte> whole) {
  if (!whole.empty()) check_fits(parameter, slot, whole.size());
  blank_ = blank_ && whole.empty();
  if (blank_ || remote_.seat() != 0) return;
  for_each_chunk(parameter, whole, [&](std::size_t chunk, auto part) { remote_.store(chunk, slot, part); });
}

std::int64_t ServerState::updates(std::size_t parameter) const {
  std::int64_t count = 0;
  const std::size_t first = remote_.chunks().first_of.at(parameter);
  if (first == remote_.chunks().first_of.at(parameter + 1)) return 0;
  remote_.pull(first, server::kUpdates, [&](const server::Message& answer) { count = answer.head.number; });
  remote_.wait_for_pulls();
  return count;
}

void ServerState::set_updates(std::size_t parameter, std::int64_t count) {
  blank_ = blank_ && count == 0;
  if (blank_ || remote_.seat() != 0) return;
  for_each_chunk(parameter, std::span<std::byte>(),
                 [&](std::size_t chunk, auto) { remote_.store(chunk, server::kUpdates, {}, count); });
}

}  // namespace covey
