#pragma once

#include "covey/group.h"
#include "store/store.h"

namespace covey {

/// The names of the records that a job's processes share, all in the live table.
struct JobKeys {
  explicit JobKeys(const std::string& job) : all("run/" + job + "/") {}

  std::string all;
  std::string roster = all + "roster";            ///< It exists once the job trains elastically.
  std::string federated = all + "federated";      ///< It exists if the job does without any worker but its chief.
  std::string candidates = all + "candidate/";    ///< Each followed by an id.
  std::string servers = all + "servers";          ///< From the launcher: each HOST:PORT.
  std::string checkpoints = all + "checkpoints";  ///< Copies in the store.
  std::string ended = all + "ended";              ///< From the launcher, once all workers have.
};

inline std::shared_ptr<store::Store> connect_to_store(const GroupOptions& options) {
  return store::connect(options.store, {options.store_key.empty() ? options.key : options.store_key, options.tls});
}

}  // namespace covey
