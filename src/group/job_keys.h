#pragma once

#include "covey/group.h"
#include "store/connect.h"

namespace covey {

/// The names of the records that a job's processes share, all in the live table.
struct JobKeys {
  explicit JobKeys(const std::string& job) : all("run/" + job + "/") {}

  std::string all;
  std::string roster = all + "roster";            ///< It exists once the job trains elastically.
  std::string federated = all + "federated";      ///< It exists if only the job's chief is indispensable.
  std::string candidates = all + "candidate/";    ///< A prefix, which each candidate's id follows.
  std::string servers = all + "servers";          ///< The launcher lists each server's HOST:PORT here.
  std::string checkpoints = all + "checkpoints";  ///< It lists the checkpoints that the store holds.
  std::string ended = all + "ended";              ///< The launcher writes it once all workers have ended.
};

inline std::shared_ptr<store::Store> connect_to_store(const GroupOptions& options) {
  return store::connect(options.store, {options.store_key.empty() ? options.key : options.store_key, options.tls});
}

}  // namespace covey
