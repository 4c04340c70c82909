#pragma once

#include <functional>

#include "cluster/folder_tree.h"

namespace covey::cluster {

/// Keeps what a fetch would overwrite, as NAME.~1~, NAME.~2~ and so on.
class Backups {
 public:
  /// Keeps the file at `place`, unless `successor` or an earlier backup has the same bytes.
  void keep_file(const std::filesystem::path& place, const std::filesystem::path& successor);
  /// Keeps the checkpoint in `root` that `successor` would replace, if that is of a later step.
  void keep_checkpoint(const std::filesystem::path& root, const Item& successor);
  /// Removes those whose originals have come back since, and logs the others.
  void finish();

 private:
  struct Backup {
    std::filesystem::path path;
    std::function<bool()> is_needless;
  };

  std::vector<Backup> made_;
};

}  // namespace covey::cluster
