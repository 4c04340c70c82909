#include "state/checkpoint_folder.h"

#include <fstream>

#include "base/digest.h"
#include "base/elements.h"
#include "base/files.h"
#include "base/text.h"

namespace covey {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxManifestBytes = 256 * kMiB;

}  // namespace

fs::path CheckpointFolder::committed(const std::string& name) const {
  return fs::exists(draft(kManifest)) && fs::exists(draft(name)) ? draft(name) : folder_ / name;
}

bool CheckpointFolder::holds_checkpoint() const { return fs::exists(committed(kManifest)); }

Manifest CheckpointFolder::read_manifest() const {
  if (!holds_checkpoint()) fail(folder_.string(), " holds no checkpoint: it has no ", kManifest);
  const fs::path path = committed(kManifest);
  return Manifest::from_json(read_file(path, kMaxManifestBytes), path.string());
}

fs::path CheckpointFolder::verified(const Manifest& manifest, const std::string& name) const {
  fs::path path = committed(name);
  verify(manifest, name, path);
  return path;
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
  const CheckpointFolder target(other);
  target.begin_save();
  for (const char* name : {kModel, kOptimizer}) {
    fs::copy_file(committed(name), target.draft(name), fs::copy_options::overwrite_existing);
    verify(manifest, name, target.draft(name));
  }
  target.commit(manifest);
  return manifest;
}

void CheckpointFolder::verify(const Manifest& manifest, const std::string& name, const fs::path& path) const {
  if (!manifest.files.contains(name)) fail("the checkpoint in ", folder_.string(), " has no ", name);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_errno("cannot open " + path.string());
  Sha256 hash;
  std::string block(kMiB, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0) {
    hash.add(std::string_view(block).substr(0, file.gcount()));
  }
  if (hash.hex() != manifest.files.at(name).sha256) {
    fail(committed(name).string(), " is damaged: its checksum is not the one in ", kManifest);
  }
}

void CheckpointFolder::begin_save() const {
  std::error_code error;
  fs::create_directories(folder_, error);
  if (error) fail("cannot create ", folder_.string(), ": ", error.message());
  if (fs::exists(draft(kManifest))) settle();
}

void CheckpointFolder::commit(const Manifest& manifest) const {
  replace_file(draft(kManifest), manifest.to_json());
  settle();
}

void CheckpointFolder::settle() const {
  for (const char* name : kFiles) {
    if (!fs::exists(draft(name))) continue;
    fs::rename(draft(name), folder_ / name);
    sync_folder(folder_);
  }
}

}  // namespace covey
