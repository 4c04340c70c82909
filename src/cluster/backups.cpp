#include "cluster/backups.h"

#include <utility>

#include "base/listing.h"
#include "base/log.h"
#include "base/text.h"
#include "state/checkpoint_folder.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

fs::path numbered(const fs::path& place, int number) { return cat(place.string(), ".~", number, "~"); }

bool are_alike(const fs::path& one, const fs::path& other) {
  return is_regular_file(one) && is_regular_file(other) && file_size(one) == file_size(other) &&
         digest_of_file(one) == digest_of_file(other);
}

}  // namespace

void Backups::keep_file(const fs::path& place, const fs::path& successor) {
  if (!is_regular_file(place) || are_alike(place, successor)) return;
  int number = 1;
  for (; exists(numbered(place, number)); ++number) {
    if (are_alike(numbered(place, number), place)) return;
  }
  const fs::path backup = numbered(place, number);
  fs::rename(place, backup);
  made_.push_back({backup, [=] { return are_alike(backup, place); }});
}

void Backups::keep_checkpoint(const fs::path& root, const Item& successor) {
  const auto step_there = [=] { return describe_item(root, successor.path).value_or(Item()).step; };
  const std::int64_t step = step_there();
  if (step <= successor.step) return;
  const fs::path place = fs::canonical((root / successor.path).parent_path());
  int number = 1;
  while (exists(numbered(place, number))) ++number;
  CheckpointFolder(place).copy_to(numbered(place, number));
  made_.push_back({numbered(place, number), [=] { return step_there() == step; }});
}

void Backups::finish() {
  constexpr std::size_t kMaxNamed = 5;
  std::vector<std::string> names;
  for (const Backup& backup : std::exchange(made_, {})) {
    if (backup.is_needless()) {
      fs::remove_all(backup.path);
    } else {
      names.push_back(backup.path.string());
    }
  }
  if (names.empty()) return;
  log("other versions, from this folder or from another node, are kept as ", some_of(names, kMaxNamed));
}

}  // namespace covey::cluster
