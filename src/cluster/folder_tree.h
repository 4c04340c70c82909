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
  std::string path;           ///< It is relative to the root. A checkpoint has its manifest's path.
  std::string stamp;          ///< Changes when the item does. A link's is its target.
  std::int64_t modified = 0;  ///< In nanoseconds since 1970.
  std::int64_t step = -1;     ///< Of a checkpoint.
  std::uint64_t bytes = 0;    ///< Of a file.
  std::uint32_t mode = 0;
};

/// Returns the items by path. It does not follow links, and it leaves out .git, __pycache__, lock files and
/// virtual environments.
std::map<std::string, Item> scan_folder(const std::filesystem::path& root);
std::optional<Item> describe_item(const std::filesystem::path& root, const std::string& path);
/// Returns the files that make up `item`, relative to the folder that holds it.
std::vector<std::string> files_of(const std::filesystem::path& root, const Item& item);
/// Whether the file at `path` belongs to a checkpoint that is there.
bool is_in_checkpoint(const std::filesystem::path& root, const std::string& path);

/// Refuses a path that leaves `root`, or leads through a link.
std::filesystem::path place_within(const std::filesystem::path& root, const std::string& path);
/// Whether a lexically normal `path` points outside its base folder.
bool leads_outside(const std::filesystem::path& path);
/// Whether a component of `path` begins with a dot, as in the paths of a user's keys and settings.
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
std::string merged_journal(const std::string& journal, const std::string& other);
bool is_journal(const Item& item);

}  // namespace covey::cluster
