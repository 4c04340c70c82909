#include "state/checkpoint_folder.h"

#include <unistd.h>

#include "base/digest.h"
#include "base/elements.h"
#include "base/fault_point.h"
#include "base/files.h"
#include "base/log.h"
#include "state/folder_lock.h"

namespace covey {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxManifestBytes = 256 * kMiB;
constexpr std::string_view kDraftPrefix = ".save2-";
// A draft's first file, which becomes its manifest. Whoever removes it makes sure that the draft is never committed.
constexpr const char* kUncommittedManifest = "manifest.uncommitted";

}  // namespace

std::vector<fs::path> CheckpointFolder::drafts() const {
  std::vector<fs::path> found;
  std::error_code no_folder;
  for (const fs::path& entry : fs::directory_iterator(folder_, no_folder)) {
    if (entry.filename().string().starts_with(kDraftPrefix)) found.push_back(entry);
  }
  return found;
}

// Version 1 of a save wrote NAME.next beside each file, and was committed once manifest.json.next was there.
fs::path CheckpointFolder::version_1_draft(const std::string& name) const { return folder_ / (name + ".next"); }

fs::path CheckpointFolder::committed(const std::string& name) const {
  for (const fs::path& draft : drafts()) {
    if (fs::exists(draft / kManifest) && fs::exists(draft / name)) return draft / name;
  }
  const bool is_half_moved = fs::exists(version_1_draft(kManifest)) && fs::exists(version_1_draft(name));
  return is_half_moved ? version_1_draft(name) : folder_ / name;
}

// The second look finds a manifest that has just moved up.
bool CheckpointFolder::holds_checkpoint() const {
  return fs::exists(committed(kManifest)) || fs::exists(folder_ / kManifest);
}

bool CheckpointFolder::can_resume() const {
  // These come first, since a save may be committed at any moment.
  const bool has_optimizer = fs::exists(folder_ / kOptimizer);
  const bool has_model = fs::exists(folder_ / kModel);
  if (holds_checkpoint()) return true;
  if (has_optimizer) {
    fail(folder_.string(), " holds a checkpoint that has lost its ", kManifest,
         "; put that file back, or move the folder away to start from step 0");
  }
  // A file of weights alone may come from elsewhere, such as a pretrained model, so it is no error.
  if (has_model) log(folder_.string(), " has a ", kModel, " but no checkpoint, so training starts from step 0");
  return false;
}

Manifest CheckpointFolder::read_manifest() const {
  if (!holds_checkpoint()) fail(folder_.string(), " holds no checkpoint: it has no ", kManifest);
  const fs::path path = committed(kManifest);
  return Manifest::from_json(read_file(path, kMaxManifestBytes), path.string());
}

std::ifstream CheckpointFolder::open_verified(const Manifest& manifest, const std::string& name) const {
  const fs::path path = committed(name);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_errno("cannot open " + path.string());
  verify(manifest, name, file);
  file.clear();
  file.seekg(0);
  return file;
}

std::int64_t CheckpointFolder::step() const {
  try {
    return read_manifest().step;
  } catch (const Error&) {
    return -1;
  }
}

Manifest CheckpointFolder::copy_to(const fs::path& other) const {
  Manifest manifest = read_manifest();
  const bool is_copied = CheckpointFolder(other).replace([&](const fs::path& draft) {
    for (const char* name : {kModel, kOptimizer}) {
      fs::copy_file(committed(name), draft / name);
      std::ifstream copy(draft / name, std::ios::binary);
      verify(manifest, name, copy);
    }
    return manifest;
  });
  if (!is_copied) fail("a later process of this job has taken over ", other.string());
  return manifest;
}

void CheckpointFolder::verify(const Manifest& manifest, const std::string& name, std::istream& file) const {
  if (!manifest.files.contains(name)) fail("the checkpoint in ", folder_.string(), " has no ", name);
  Sha256 hash;
  std::string block(kMiB, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0) {
    hash.add(std::string_view(block).substr(0, file.gcount()));
  }
  if (hash.hex() != manifest.files.at(name).sha256) {
    fail(committed(name).string(), " is damaged: its checksum is not the one in ", kManifest);
  }
}

// The order matters. A successor records its term before it looks for drafts, and this writer makes its draft before it
// reads the terms. So either this writer learns of the successor, or the successor removes this draft.
bool CheckpointFolder::replace(const WriteFiles& write) const {
  const FolderLock lock(folder_);
  const fs::path draft = folder_ / cat(kDraftPrefix, to_hex(random_bytes(8)));
  std::error_code ignored;
  try {
    if (std::error_code error; !fs::create_directory(draft, error))
      fail("cannot create ", draft.string(), ": ", error.message());
    OutputFile manifest(draft / kUncommittedManifest);
    fault_point(FaultPoint::save_drafted);
    const std::vector<fs::path> found = drafts();
    if (lock.is_superseded()) fail("this chief has been replaced");
    fault_point(FaultPoint::save_checked);
    for (const fs::path& other : found) {
      if (other.filename() != draft.filename()) complete_or_remove(other);
    }
    complete_or_remove_version_1();
    manifest.write(write(draft).to_json());
    manifest.sync();
    fault_point(FaultPoint::save_written);
    if (std::rename((draft / kUncommittedManifest).c_str(), (draft / kManifest).c_str()) != 0)
      fail_errno("cannot commit " + draft.string() + ", which another process may have removed");
  } catch (const std::exception&) {
    fs::remove_all(draft, ignored);
    if (lock.is_superseded()) return false;
    throw;
  }
  fault_point(FaultPoint::save_committed);
  complete(draft);
  return !lock.is_superseded();
}

// A file that is gone has been moved by another writer, who completes the same save.
void CheckpointFolder::move_up(const fs::path& from, const std::string& name) const {
  if (std::rename(from.c_str(), (folder_ / name).c_str()) != 0 && errno != ENOENT && errno != ESTALE)
    fail_errno("cannot rename " + from.string());
  sync_folder(folder_);
}

void CheckpointFolder::complete(const fs::path& draft) const {
  // The commit must be on the disk before any file of the old checkpoint is replaced.
  sync_folder(draft);
  sync_folder(folder_);
  move_up(draft / kModel, kModel);
  fault_point(FaultPoint::save_half_moved);
  move_up(draft / kOptimizer, kOptimizer);
  move_up(draft / kManifest, kManifest);
  rmdir(draft.c_str());
}

void CheckpointFolder::complete_or_remove(const fs::path& draft) const {
  if (rmdir(draft.c_str()) == 0) return;  // Its writer had not begun, and now cannot.
  fs::remove(draft / kUncommittedManifest);
  if (fs::exists(draft / kManifest)) return complete(draft);
  std::error_code ignored;  // Its writer may be adding files, and then removes them itself.
  fs::remove_all(draft, ignored);
}

void CheckpointFolder::complete_or_remove_version_1() const {
  const bool is_committed = fs::exists(version_1_draft(kManifest));
  for (const char* name : kFiles) {
    if (is_committed) move_up(version_1_draft(name), name);
    fs::remove(version_1_draft(name));
  }
  fs::remove(version_1_draft(kManifest) += ".tmp");
}

}  // namespace covey
