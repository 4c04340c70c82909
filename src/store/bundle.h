#pragma once

#include <filesystem>
#include <fstream>
#include <functional>

#include "store/store.h"

/// A bundle is an archive of files in the store, cut into blobs. It holds only plain files and folders, so no symbolic
/// link can lead a later entry out of the folder that it is unpacked in.
namespace covey::store {

constexpr std::uint64_t kMaxBundleBytes = 4096 * kMiB;
constexpr std::size_t kMaxBundleFiles = 200'000;

/// The handle by which a record refers to a bundle.
struct Bundle {
  std::string id;  ///< Random, so that no blob of another bundle opens in this one. Empty for no bundle.
  std::int64_t blobs = 0;

  bool operator==(const Bundle&) const = default;
};

/// Writes a bundle. The destructor removes it from the store unless finish() was called.
class Packer {
 public:
  explicit Packer(Store& store);
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer();

  /// Adds a file or an empty folder under the path `name`.
  void add(const std::string& name, const std::filesystem::path& path);
  void add(const std::string& name, std::istream& content, std::uint64_t size, bool executable = false);
  Bundle finish();

 private:
  void write(std::string_view bytes);
  void flush();

  Store& store_;
  Bundle bundle_;
  std::string pending_;
};

/// Returns the relative paths of the files and empty folders below `folder`, following links. It skips a path if any
/// component matches an `excluded` pattern, and throws if the files are too many or too large for a bundle.
std::vector<std::string> list_files(const std::filesystem::path& folder, const std::vector<std::string>& excluded,
                                    const std::function<bool(const std::filesystem::directory_entry&)>& is_wanted = {});

/// Unpacks the bundle into `folder`/`inside`, overwriting files of the same names, and returns the names. It refuses an
/// entry that would lie outside `folder`.
std::vector<std::string> unpack(Store& store, const Bundle& bundle, const std::filesystem::path& folder,
                                const std::filesystem::path& inside = {});

void remove(Store& store, const Bundle& bundle);

}  // namespace covey::store
