#include "group/on_rank.h"

#include <array>

#include "base/digest.h"
#include "base/elements.h"
#include "base/text.h"

namespace covey {

std::string on_rank(const Group& group, int rank, const std::function<std::string()>& action) {
  constexpr std::uint64_t kMaxSharedBytes = 1024 * kMiB;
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
  if (length > kMaxSharedBytes) fail("rank ", rank, " announced ", length, " bytes; the limit is ", kMaxSharedBytes);
  result.resize(length);
  group.broadcast({result.data(), result.size(), DType::uint8}, rank);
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
