#include "cluster/installation.h"

#include <fcntl.h>
#include <sys/utsname.h>

#include <fstream>

#include "base/digest.h"
#include "base/elements.h"
#include "base/files.h"
#include "base/log.h"
#include "cluster/hosts.h"
#include "cluster/process.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

constexpr int kLacksCovey = 86;

std::optional<Installation> find_own() {
  const fs::path package = own_executable().parent_path().parent_path();
  if (package.filename() != "covey" || !fs::exists(package / "__init__.py")) return std::nullopt;
  Installation found{.site = package.parent_path(), .parts = {"covey"}};
  if (fs::exists(found.site / "covey.libs")) found.parts.emplace_back("covey.libs");
  for (const fs::path& entry : fs::directory_iterator(found.site)) {
    if (!entry.filename().string().starts_with("covey-") || !fs::exists(entry / "RECORD")) continue;
    found.parts.push_back(entry.filename());
    found.place_of_copy =
        ".cache/covey/releases/" + Sha256().add(read_file(entry / "RECORD", 16 * kMiB)).hex().substr(0, 16);
    constexpr std::string_view kNeed = "Requires-Dist: ";
    std::ifstream metadata(entry / "METADATA");
    for (std::string line; std::getline(metadata, line) && !line.empty();) {
      if (line.starts_with(kNeed) && !line.starts_with(cat(kNeed, "uv")))
        found.needs.push_back(line.substr(kNeed.size()));
    }
    return found;
  }
  return std::nullopt;
}

void copy_to(const std::string& host, const Installation& own, double timeout) {
  log("copying Covey to ", host);
  std::vector<std::string> pack = {"tar", "-c", "-h", "--exclude=__pycache__", "-C", own.site};
  pack.insert(pack.end(), own.parts.begin(), own.parts.end());
  if (const fs::path uv = find_uv(); uv.is_absolute()) pack.insert(pack.end(), {"-C", uv.parent_path(), "uv"});
  // It takes its place in one step, so that no launcher finds half of it.
  const std::string unpack =
      cat("place=", own.place_of_copy, R"(; mkdir -p "${place%/*}" && draft=$(mktemp -d "$place.XXXXXX") || exit; )",
          R"(tar -x -m -o -C "$draft" && mv -T "$draft" "$place"; rm -rf "$draft"; [ -d "$place" ])");
  Pipe archive;
  const pid_t packer = spawn({.arguments = pack, .output = archive.write.get()});
  const pid_t unpacker = spawn({.arguments = over_ssh(host, unpack, timeout), .input = archive.read.get()});
  archive.read.close();
  archive.write.close();
  const int status = wait_for_exit(unpacker);
  if (wait_for_exit(packer) != 0 || status != 0) fail("cannot copy Covey to ", host, "; the line above says why");
}

}  // namespace

const std::optional<Installation>& Installation::own() {
  static const std::optional<Installation> found = find_own();
  return found;
}

std::string find_uv() {
  if (const auto& own = Installation::own()) {
    for (const fs::path& uv : {own->site / "uv", own->site / "../../../bin/uv"}) {
      if (fs::is_regular_file(uv)) return uv.lexically_normal();
    }
  }
  return "uv";
}

void bring_covey_to(const std::vector<std::string>& hosts, double timeout) {
  const auto& own = Installation::own();
  if (!own) return;
  utsname system{};
  uname(&system);
  const std::string check =
      cat("[ -x ", shell_quote(own_executable()), " ] || [ -d ", own->place_of_copy, R"sh( ] || [ "$(uname -m)" != )sh",
          shell_quote(system.machine), " ] || exit ", kLacksCovey);
  const net::Fd nothing(open("/dev/null", O_RDWR | O_CLOEXEC));
  std::map<std::string, pid_t> checks;
  for (const std::string& host : hosts) {
    if (host.empty() || checks.contains(host)) continue;
    checks[host] = spawn({over_ssh(host, check, timeout), {}, nothing.get(), nothing.get(), nothing.get()});
  }
  std::erase_if(checks, [](const auto& entry) { return wait_for_exit(entry.second) != kLacksCovey; });
  for (const auto& [host, pid] : checks) copy_to(host, *own, timeout);
}

}  // namespace covey::cluster
