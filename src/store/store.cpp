#include "store/store.h"

#include <algorithm>
#include <thread>

#include "base/digest.h"
#include "base/text.h"
#include "base/time.h"

namespace covey::store {

Value update(Store& store, Table table, const std::string& key, const std::function<Value(const Value&)>& change) {
  constexpr double kPatience = 30;
  constexpr double kLongestPause = 0.25;
  double pause = 0.01;
  for (const Deadline deadline(kPatience); !deadline.passed(); pause = std::min(2 * pause, kLongestPause)) {
    const Value before = store.get(table, key);
    Value after = change(before);
    if (after == before || store.swap(table, key, before, after)) return after;
    // The pause is random, because writers that all retried at once would keep colliding.
    std::this_thread::sleep_for(Seconds(pause * static_cast<std::uint8_t>(random_bytes(1)[0]) / 256));
  }
  throw Unavailable(cat("the record ", key, " kept changing for ", kPatience, " s"));
}

}  // namespace covey::store
