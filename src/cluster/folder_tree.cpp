#include "cluster/folder_tree.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/elements.h"
#include "base/files.h"
#include "base/text.h"
#include "cluster/recipe.h"
#include "record/journal.h"
#include "state/checkpoint_folder.h"
#include "state/folder_lock.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;
using Kind = Item::Kind;

constexpr std::string_view kStagingPrefix = ".covey-incoming-";
constexpr std::int64_t kNanoseconds = 1'000'000'000;

bool is_left_out(const std::string& name) {
  return name == ".git" || name == "__pycache__" || name == FolderLock::kFile || name.starts_with(kStagingPrefix);
}

bool is_draft(const std::string& name) {
  return name.starts_with(".save2-") ||
         std::ranges::any_of(CheckpointFolder::kFiles, [&](auto file) { return name.starts_with(cat(file, ".next")); });
}

bool is_checkpoint_file(const std::string& name) {
  return std::ranges::count(CheckpointFolder::kFiles, name) > 0 || is_draft(name);
}

std::optional<Item> describe_plain(const fs::path& root, const std::string& path) {
  struct stat facts{};
  if (lstat((root / path).c_str(), &facts) != 0) return std::nullopt;
  Item item{.path = path,
            .modified = facts.st_mtim.tv_sec * kNanoseconds + facts.st_mtim.tv_nsec,
            .bytes = static_cast<std::uint64_t>(facts.st_size),
            .mode = facts.st_mode & ACCESSPERMS};
  if (S_ISREG(facts.st_mode)) {
    item.stamp = cat(item.bytes, " ", item.modified, " ", item.mode);
    return item;
  }
  if (!S_ISLNK(facts.st_mode) && !S_ISDIR(facts.st_mode)) return std::nullopt;
  item.kind = S_ISLNK(facts.st_mode) ? Kind::link : Kind::empty_folder;
  item.stamp = item.kind == Kind::link ? fs::read_symlink(root / path).string() : ".";
  return item;
}

std::optional<Item> describe_checkpoint(const fs::path& root, const fs::path& inside) {
  const CheckpointFolder folder(root / inside);
  try {
    if (!folder.holds_checkpoint()) return std::nullopt;
    const Manifest manifest = folder.read_manifest();
    Item item{.kind = Kind::checkpoint,
              .path = inside / CheckpointFolder::kManifest,
              .stamp = Sha256().add(manifest.to_json()).hex(),
              .step = manifest.step};
    const std::vector<std::string> names = files_of(root, item);
    for (const auto& [name, expected] : manifest.files) {
      const auto is_it = [&](const std::string& other) {
        return fs::path(other).filename().string().starts_with(name);
      };
      // People delete the optimizer's state to save room. What is left are plain files.
      if (std::ranges::none_of(names, is_it) && !fs::exists(root / inside / name)) return std::nullopt;
      // Another program may have written over one file.
      const auto file = std::ranges::none_of(names, is_draft) ? describe_plain(root, inside / name) : std::nullopt;
      if (file && file->bytes != expected.bytes) item.stamp += cat(" ", file->bytes);
    }
    for (const std::string& name : names) {
      const auto file = describe_plain(root, inside / name);
      if (file && name.find(CheckpointFolder::kManifest) != std::string::npos)
        item.modified = std::max(item.modified, file->modified);
    }
    return item;
  } catch (const Error&) {
    return std::nullopt;  // It is another program's manifest, or a damaged one.
  }
}

void scan_below(const fs::path& root, const fs::path& inside, std::map<std::string, Item>& items) {
  const std::size_t before = items.size();
  const auto checkpoint = describe_checkpoint(root, inside);
  if (checkpoint) items[checkpoint->path] = *checkpoint;
  for (const fs::path& entry : fs::directory_iterator(root / inside)) {
    const std::string name = entry.filename();
    if (is_left_out(name) || (checkpoint ? is_checkpoint_file(name) : is_draft(name))) continue;
    const auto item = describe_plain(root, inside / name);
    if (item && item->kind == Kind::empty_folder && !is_virtual_environment(entry))
      scan_below(root, inside / name, items);
    if (item && item->kind != Kind::empty_folder) items[item->path] = *item;
  }
  if (items.size() == before && !inside.empty()) items[inside] = {Kind::empty_folder, inside, "."};
}

// The part of a journal that one chief wrote, from its "start" line on.
struct Stretch {
  std::string first_line;
  std::int64_t step = 0;
  std::string text;
};

std::vector<Stretch> stretches_of(const std::string& journal) {
  std::istringstream file(journal);
  std::vector<Stretch> stretches;
  for (std::string line; std::getline(file, line);) {
    const auto fields = nlohmann::json::parse(line.find("\"start\"") == std::string::npos ? "" : line, nullptr, false);
    const bool starts = fields.contains("kind") && fields["kind"] == "start" && fields.contains("step") &&
                        fields["step"].is_number_integer();
    if (starts || stretches.empty()) stretches.push_back({line, starts ? fields["step"].get<std::int64_t>() : 0});
    stretches.back().text += line + "\n";
  }
  return stretches;
}

}  // namespace

std::map<std::string, Item> scan_folder(const fs::path& root) {
  std::map<std::string, Item> items;
  if (fs::is_directory(root)) scan_below(root, "", items);
  return items;
}

std::optional<Item> describe_item(const fs::path& root, const std::string& path) {
  const bool is_manifest = fs::path(path).filename() == CheckpointFolder::kManifest;
  const auto checkpoint = is_manifest ? describe_checkpoint(root, fs::path(path).parent_path()) : std::nullopt;
  return checkpoint ? checkpoint : describe_plain(root, path);
}

std::vector<std::string> files_of(const fs::path& root, const Item& item) {
  const fs::path place = root / item.path;
  if (item.kind == Kind::file) return {place.filename()};
  std::vector<std::string> names;
  if (item.kind != Kind::checkpoint) return names;
  std::error_code has_moved;
  for (const fs::directory_entry& entry : fs::directory_iterator(place.parent_path())) {
    const fs::path name = entry.path().filename();
    if (!is_checkpoint_file(name)) continue;
    if (!entry.is_directory(has_moved)) names.push_back(name);
    for (const fs::path& file : fs::directory_iterator(entry, has_moved)) names.push_back(name / file.filename());
  }
  return names;
}

bool is_in_checkpoint(const fs::path& root, const std::string& path) {
  return is_checkpoint_file(fs::path(path).filename()) && describe_checkpoint(root, fs::path(path).parent_path());
}

fs::path place_within(const fs::path& root, const std::string& path) {
  if (path.empty() || path.find('\0') != std::string::npos) fail("'", path, "' is not a path");
  fs::path place = root;
  for (const std::string& part : split(path, '/')) {
    if (part.empty() || part == "." || part == ".." || part == ".git")
      fail("the path '", path, "' would lie outside its folder");
    if (place != root && fs::is_symlink(place)) fail(place.string(), " is a link, so nothing is written through it");
    place /= part;
  }
  return place;
}

bool leads_outside(const fs::path& path) { return path.empty() || path.is_absolute() || *path.begin() == ".."; }

bool is_hidden(const fs::path& path) {
  return std::ranges::any_of(path, [](const fs::path& name) { return name != "." && name.string().starts_with('.'); });
}

std::int64_t nanoseconds_since_1970() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

void set_modified(const fs::path& path, std::int64_t nanoseconds) {
  const std::int64_t time = std::max<std::int64_t>(0, nanoseconds);
  const std::array times = {timespec{.tv_nsec = UTIME_OMIT}, timespec{time / kNanoseconds, time % kNanoseconds}};
  utimensat(AT_FDCWD, path.c_str(), times.data(), AT_SYMLINK_NOFOLLOW);  // Not every file system allows it.
}

std::string digest_of_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  Sha256 hash;
  std::string block(kMiB, '\0');
  while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0)
    hash.add(std::string_view(block).substr(0, file.gcount()));
  return hash.hex();
}

StagingFolder::StagingFolder(const fs::path& parent) : path_(parent / cat(kStagingPrefix, to_hex(random_bytes(8)))) {
  if (std::error_code error; !fs::create_directories(path_, error))
    fail("cannot write in ", parent.string(), ": ", error.message());
}

StagingFolder::~StagingFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void install_item(const Item& item, const fs::path& folder, const fs::path& root) {
  const fs::path place = place_within(root, item.path);
  fs::create_directories(item.kind == Kind::empty_folder ? place : place.parent_path());
  if (item.kind == Kind::file || item.kind == Kind::link) fs::rename(folder / place.filename(), place);
  if (item.kind != Kind::checkpoint) return;
  CheckpointFolder(folder).copy_to(place.parent_path());
  set_modified(place, item.modified);
  // Closing any descriptor of the file drops this process's lock, for the next launcher that fetches into the folder.
  std::ifstream(place.parent_path() / FolderLock::kFile).close();
}

void merge_journals(const fs::path& journal, const fs::path& other) {
  constexpr std::size_t kMaxBytes = 4096 * kMiB;
  replace_file(journal, merged_journal(read_file(journal, kMaxBytes), read_file(other, kMaxBytes)));
}

std::string merged_journal(const std::string& journal, const std::string& other) {
  std::vector<Stretch> merged = stretches_of(journal);
  const std::vector<Stretch> others = stretches_of(other);
  const auto shared =
      std::ranges::mismatch(merged, others, {}, &Stretch::first_line, &Stretch::first_line).in1 - merged.begin();
  for (const Stretch& stretch : others) {
    const auto same = std::ranges::find(merged, stretch.first_line, &Stretch::first_line);
    if (same == merged.end()) {
      merged.push_back(stretch);
    } else if (same->text.size() < stretch.text.size()) {
      *same = stretch;
    }
  }
  // The parts are sorted by step, since the hosts' clocks need not agree.
  std::ranges::stable_sort(merged.begin() + shared, merged.end(), {}, &Stretch::step);
  std::string text;
  for (const Stretch& stretch : merged) text += stretch.text;
  return text;
}

bool is_journal(const Item& item) {
  return item.kind == Kind::file && fs::path(item.path).filename() == record::Journal::kFile;
}

}  // namespace covey::cluster
