#include "cluster/job_folder.h"

#include "base/files.h"
#include "base/text.h"

namespace covey::cluster {

namespace fs = std::filesystem;

void JobFolder::unpack(store::Store& store, std::span<const store::Bundle> bundles) {
  const std::scoped_lock lock(mutex_);
  if (fs::exists(mark()) && fs::exists(path_)) return;
  // The files are backdated to the mark, so that whatever a task writes is newer, even on a coarse clock.
  const auto then = fs::file_time_type::clock::now() - std::chrono::seconds(5);
  for (const store::Bundle& bundle : bundles) {
    for (const std::string& name : store::unpack(store, bundle, path_)) fs::last_write_time(path_ / name, then);
  }
  replace_file(mark(), "");
  fs::last_write_time(mark(), then);
}

JobFolder::Results JobFolder::pack_results(store::Store& store) const {
  if (!fs::exists(mark()) || !fs::exists(path_)) return {};
  const auto unpacked = fs::last_write_time(mark());
  Results results;
  // A link that a task has made may lead to anything, such as a whole data set.
  const auto is_result = [&](const fs::directory_entry& entry) {
    if (entry.is_symlink())
      results.links.push_back(
          cat(entry.path().lexically_relative(path_).string(), " -> ", fs::read_symlink(entry).string()));
    return !entry.is_symlink() && (entry.is_directory() || entry.last_write_time() != unpacked);
  };
  const std::vector<std::string> names = store::list_files(path_, {"__pycache__", ".lock"}, is_result);
  if (names.empty()) return results;
  store::Packer packer(store);
  for (const std::string& name : names) packer.add(name, path_ / name);
  results.bundle = packer.finish();
  return results;
}

void JobFolder::remove() const {
  std::error_code ignored;
  fs::remove(mark(), ignored);
  fs::remove_all(record(), ignored);
  fs::remove_all(path_, ignored);
}

}  // namespace covey::cluster
