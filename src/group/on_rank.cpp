#include "group/on_rank.h"

#include <unistd.h>

#include <array>

#include "base/digest.h"
#include "base/elements.h"
#include "base/text.h"

namespace covey {

std::string on_rank(const Group& group, int rank, const std::function<std::string()>& action) {
  constexpr std::uint64_t kPieceBytes = 64 * kMiB;
  std::string result;
  std::array<std::uint64_t, 2> summary{};
  auto& [failed, length] = summary;
  if (group.rank() == rank) {
    try {
      result = action();
    } catch (const std::exception& error) {
      failed = 1;
      result = error.what();
    }
    length = result.size();
  }
  group.broadcast(summary, rank);
  if (length > kPieceBytes) {
    const auto memory = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    if (length > memory) fail("rank ", rank, " announced ", length, " bytes, and this host has only ", memory);
  }
  // Memory is touched piece by piece, so a length that no data follows costs little.
  result.reserve(length);
  for (std::uint64_t done = 0; done < length; done += kPieceBytes) {
    const std::uint64_t piece = std::min(kPieceBytes, length - done);
    if (group.rank() != rank) result.resize(done + piece);
    group.broadcast({result.data() + done, piece, DType::uint8}, rank);
  }
  if (failed != 0) throw Error(result);
  return result;
}

bool is_alike_on_all(const Group& group, std::string_view own) {
  const std::int64_t hash = checksum(own);
  std::array extremes = {hash, -hash};
  group.all_reduce(extremes, Op::max);
  return extremes[0] == -extremes[1];
}

}  // namespace covey
