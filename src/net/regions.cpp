#include "net/regions.h"

#include <algorithm>

#include "base/bytes.h"

namespace covey::net {

Regions::Regions(Control& control, int rank, std::function<void(int)> check)
    : control_(control), rank_(rank), check_(std::move(check)) {}

void Regions::expose(std::uint64_t id, std::shared_ptr<Memory> memory, const std::vector<int>& readers,
                     Refresh refresh) {
  const std::scoped_lock lock(mutex_);
  regions_[id] = {std::move(memory), {readers.begin(), readers.end()}, std::move(refresh)};
}

void Regions::release(std::uint64_t id) {
  control_.send_to_all(Notice::release, Writer().put(id).bytes());
  const std::scoped_lock lock(mutex_);
  mark_released(rank_, id);
}

void Regions::mark_released(int rank, std::uint64_t id) {
  const auto found = regions_.find(id);
  if (found == regions_.end()) return;
  found->second.readers.erase(rank);
  if (found->second.readers.empty()) regions_.erase(found);
}

bool Regions::may_be_read_by(int peer) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(regions_, [&](const auto& entry) { return entry.second.readers.contains(peer); });
}

void Regions::read(int peer, std::uint64_t id, std::size_t offset, std::span<std::byte> into) {
  const std::scoped_lock one_at_a_time(reading_);
  for (std::size_t at = 0; at < into.size(); at += kMaxNoticeBytes) {
    const std::uint64_t length = std::min(kMaxNoticeBytes, into.size() - at);
    control_.send(peer, Notice::read, Writer().put(id).put<std::uint64_t>(offset + at).put(length).bytes());
    std::unique_lock lock(mutex_);
    wait(lock, peer, [&] { return answers_.contains(peer); });
    const std::string bytes = std::move(answers_.extract(peer).mapped());
    if (bytes.size() != length) fail("rank ", peer, " does not hold the state that rank ", rank_, " asked for");
    std::memcpy(&into[at], bytes.data(), length);
  }
}

void Regions::offer(int peer, std::uint64_t id, const Memory& memory) {
  control_.send(peer, Notice::memory, Writer().put(id).bytes(), memory.descriptor());
}

std::shared_ptr<Memory> Regions::attach(int peer, std::uint64_t id, std::size_t bytes) {
  std::unique_lock lock(mutex_);
  wait(lock, peer, [&] { return offers_.contains({peer, id}); });
  return Memory::attach(std::move(offers_.extract({peer, id}).mapped()), bytes);
}

void Regions::on_notice(int peer, Notice notice, std::string_view payload, Fd descriptor) {
  const std::scoped_lock lock(mutex_);
  switch (notice) {
    case Notice::read: answer(peer, payload); break;
    case Notice::bytes: answers_[peer] = payload; break;
    case Notice::release: mark_released(peer, Reader(payload).get<std::uint64_t>()); break;
    case Notice::memory: offers_[{peer, Reader(payload).get<std::uint64_t>()}] = std::move(descriptor); break;
    default: fail("a notice of unknown kind");
  }
  changed_.notify_all();
}

void Regions::answer(int peer, std::string_view request) {
  Reader reader(request);
  const auto found = regions_.find(reader.get<std::uint64_t>());
  const auto offset = reader.get<std::uint64_t>();
  const auto length = reader.get<std::uint64_t>();
  std::string_view bytes;
  const Region* const region = found != regions_.end() ? &found->second : nullptr;
  if (region != nullptr && offset <= region->memory->size() && length <= region->memory->size() - offset) {
    const std::span range(region->memory->data() + offset, length);
    if (region->refresh) region->refresh(offset, range);
    bytes = as_text(range);
  }
  control_.send(peer, Notice::bytes, bytes);
}

void Regions::wait(std::unique_lock<std::mutex>& lock, int peer, const std::function<bool()>& done) {
  while (!changed_.wait_for(lock, std::chrono::milliseconds(100), done)) {
    lock.unlock();
    check_(peer);
    lock.lock();
  }
}

}  // namespace covey::net
