#pragma once

#include "store/record.h"

namespace covey {

struct StoredCheckpoint {
  std::string folder;  ///< As the job names it.
  std::int64_t step = 0;
  store::Bundle bundle;
  std::string writer;
  std::int64_t term = 0;  ///< The writer's, as in ChiefTerm.
};

/// A job's checkpoints in the store, the latest last.
struct StoredCheckpoints {
  std::vector<StoredCheckpoint> all;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(StoredCheckpoint, folder, step, bundle, writer, term)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(StoredCheckpoints, all)

}  // namespace covey
