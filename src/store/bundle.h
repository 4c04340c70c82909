#pragma once

#include <filesystem>
#include <fstream>
#include <functional>

#include "store/store.h"

/// Files in the store: a stream of entries, cut into blobs. It holds plain files and folders alone, so no link can lead
/// a later entry out of the folder that it is unpacked in.
namespace covey::store {

constexpr std::uint64_t kMaxBundleBytes = 4096 * kMiB;
constexpr std::size_t kMaxBundleFiles = 200'000;

/// What a record keeps of a bundle.
struct Bundle {
  std::string id;  ///< Random, so that no blob of another bundle opens in this one. Empty for no bundle.
  std::int64_t blobs = 0;

  bool operator==(const Bundle&) const = default;
};

/// A bundle that is not finished is removed again.
class Packer {
 public:
  explicit Packer(Store& store);
  Packer(const Packer&) = delete;
  Packer& operator=(const Packer&) = delete;
  ~Packer();

  /// A file or an empty folder, under the path `name`.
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

/// The files and empty folders below `folder`, as paths from it, but for those with a part that matches one of the
/// `excluded` patterns. Links are followed. Refuses more than a bundle may hold.
std::vector<std::string> list_files(const std::filesystem::path& folder, const std::vector<std::string>& excluded,
                                    const std::function<bool(const std::filesystem::directory_entry&)>& is_wanted = {});

/// Writes over files of the same names, which it puts below `inside`, and returns the names. Refuses an entry that
/// would lie outside `folder`.
std::vector<std::string> unpack(Store& store, const Bundle& bundle, const std::filesystem::path& folder,
                                const std::filesystem::path& inside = {});

void remove(Store& store, const Bundle& bundle);

}  // namespace covey::store
