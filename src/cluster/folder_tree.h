#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

/// A folder as it travels between hosts. A checkpoint is one item, so no copy can mix the files of two.
namespace covey::cluster {

struct Item {
  enum class Kind : std::uint8_t { file, link, empty_folder, checkpoint };

  Kind kind = Kind::file;
  std::string path;           ///< From the root. A checkpoint goes by its manifest's.
  std::string stamp;          ///< Changes when the item does. A link's is its target.
  std::int64_t modified = 0;  ///< In nanoseconds since 1970.
  std::int64_t step = -1;     ///< Of a checkpoint.
  std::uint64_t bytes = 0;    ///< Of a file.
  std::uint32_t mode = 0;
};

/// By path. Links are not followed, and .git, __pycache__ and locks are left out.
std::map<std::string, Item> scan_folder(const std::filesystem::path& root);
std::optional<Item> describe_item(const std::filesystem::path& root, const std::string& path);
/// The files that make it up, from the folder that it is in.
std::vector<std::string> files_of(const std::filesystem::path& root, const Item& item);
/// Whether the file at `path` belongs to a checkpoint that is there.
bool is_in_checkpoint(const std::filesystem::path& root, const std::string& path);

/// Refuses a path that leaves `root`, or leads through a link.
std::filesystem::path place_within(const std::filesystem::path& root, const std::string& path);
/// Of a path that is lexically normal.
bool leads_outside(const std::filesystem::path& path);
/// Whether one of its names begins with a dot, as those of a user's keys and settings do.
bool is_hidden(const std::filesystem::path& path);
std::int64_t nanoseconds_since_1970();
void set_modified(const std::filesystem::path& path, std::int64_t nanoseconds);
std::string digest_of_file(const std::filesystem::path& path);

/// A hidden folder in which files arrive before they take their places. Scans pass over it.
class StagingFolder {
 public:
  explicit StagingFolder(const std::filesystem::path& parent);
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

/// Moves an item whose files are in `folder` to its place below `root`, all at once. Refuses a damaged checkpoint.
void install_item(const Item& item, const std::filesystem::path& folder, const std::filesystem::path& root);

/// Each chief of a job continues the journal on its own host. This adds to `journal` the parts that only `other` has.
void merge_journals(const std::filesystem::path& journal, const std::filesystem::path& other);
bool is_journal(const Item& item);

}  // namespace covey::cluster
