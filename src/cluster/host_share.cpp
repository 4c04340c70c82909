#include "cluster/host_share.h"

#include "base/control_groups.h"
#include "base/text.h"
#include "cluster/agent_folder.h"
#include "cluster/process.h"

namespace covey::cluster {

void take_share_of_host(int local_rank, int local_size, bool pin, std::map<std::string, std::string>& variables) {
  const std::vector<int> cores = allowed_cores();
  const auto border = [&](int rank) { return cores.begin() + std::ssize(cores) * rank / local_size; };
  const std::vector own(border(local_rank), border(local_rank + 1));
  const int usable = control_groups::cores_within_quota(static_cast<int>(cores.size()));
  const bool has_quota = usable < std::ssize(cores);
  // With more ranks than cores, or beside other containers, the scheduler balances better than a fixed division.
  if (pin && !has_quota && local_size <= usable) pin_to(own);
  const int threads = has_quota ? usable / local_size : static_cast<int>(own.size());
  if (!get_variable("OMP_NUM_THREADS")) variables.emplace("OMP_NUM_THREADS", cat(std::max(1, threads)));
  if (!pin || local_size == 1) return;
  const std::vector<std::string> gpus = visible_gpus(
      [&](const std::string& name) { return variables.contains(name) ? variables.at(name) : get_variable(name); });
  if (!gpus.empty()) variables["CUDA_VISIBLE_DEVICES"] = gpus[local_rank % gpus.size()];
}

}  // namespace covey::cluster
