#include "cluster/agent_folder.h"

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "base/control_groups.h"
#include "base/digest.h"
#include "base/environment.h"
#include "base/files.h"
#include "base/text.h"
#include "cluster/client.h"
#include "cluster/process.h"
#include "net/memory.h"

namespace covey::cluster {

namespace fs = std::filesystem;

namespace {

// WSL 2 has one device file for all GPUs of all makers. Its nvidia-smi is not on the PATH of a login through ssh.
std::vector<std::string> gpus_of_wsl() {
  std::vector<std::string> gpus;
  for (const std::string& line : output_of({"sh", "-c", "PATH=$PATH:/usr/lib/wsl/lib; nvidia-smi -L 2>/dev/null"})) {
    if (line.starts_with("GPU ")) gpus.push_back(cat(gpus.size()));
  }
  return gpus;
}

}  // namespace

AgentFolder::AgentFolder() {
  // The folder's name includes the host, since several hosts may share a home folder.
  for (int slot = 0; !lock_; ++slot) {
    path_ = home() / "agents" / cat(net::host_name(), "-", slot);
    fs::create_directories(path_);
    fs::permissions(path_, fs::perms::owner_all);
    lock_ = net::Fd(open((path_ / "lock").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR));
    if (!lock_) fail_errno("cannot write in " + path_.string());
    if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) lock_.close();
  }
  if (!fs::exists(path_ / "id")) replace_file(path_ / "id", to_hex(random_bytes(8)));
  id_ = read_file(path_ / "id", kKiB);
  std::ifstream ended(path_ / "ended");
  for (std::string job; ended >> job;) ended_.insert(job);
}

fs::path AgentFolder::folder_of(const std::string& job) const {
  if (job.empty() || !from_hex(job)) fail("'", job, "' is not the id of a job");
  return path_ / "jobs" / job;
}

void AgentFolder::remember_as_ended(const std::string& job) {
  if (ended_.insert(job).second) std::ofstream(path_ / "ended", std::ios::app) << job << "\n";
}

// A container has a device file for each GPU that it may use, and sees the host's others in /proc.
std::vector<std::string> visible_gpus(const Environment& environment) {
  std::vector<std::string> gpus;
  if (const auto named = environment("CUDA_VISIBLE_DEVICES")) {
    for (const std::string& name : split(*named, ',')) {
      if (trim(name).empty() || trim(name).starts_with('-')) break;
      gpus.emplace_back(trim(name));
    }
    return gpus;
  }
  if (std::getenv("CUDA_VISIBLE_DEVICES") != nullptr) return gpus;  // Set to nothing, it hides all.
  constexpr std::string_view kPrefix = "nvidia";
  std::error_code none;
  for (const fs::path& path : fs::directory_iterator("/dev", none)) {
    const std::string name = path.filename();
    if (name.starts_with(kPrefix) && parse_number<int>(name.substr(kPrefix.size()))) gpus.push_back(cat(gpus.size()));
  }
  return gpus.empty() && fs::exists("/dev/dxg", none) ? gpus_of_wsl() : gpus;
}

Resources resources_here() {
  return {control_groups::cores_within_quota(static_cast<int>(allowed_cores().size())),
          static_cast<std::int64_t>(net::available_memory(1) / kMiB), static_cast<int>(visible_gpus().size())};
}

}  // namespace covey::cluster
