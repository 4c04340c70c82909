#include "store/bundle.h"

#include <fnmatch.h>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/files.h"

namespace covey::store {
namespace {

namespace fs = std::filesystem;

constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kBlobBytes = 512 * kKiB;
constexpr std::size_t kMaxNameBytes = 4096;
constexpr int kMaxDepth = 32;

enum class Kind : std::uint32_t { end, file, program, folder };

struct Entry {
  Kind kind = Kind::end;
  std::uint32_t name_bytes = 0;
  std::uint64_t bytes = 0;
};

std::string key_of(const Bundle& bundle, std::int64_t index) { return cat("bundle/", bundle.id, "/", index); }

class Stream {
 public:
  Stream(Store& store, const Bundle& bundle) : store_(store), bundle_(bundle) {}

  std::string read(std::size_t size) {
    while (pending_.size() - taken_ < size) {
      const Value blob = next_ < bundle_.blobs ? store_.get(Table::blobs, key_of(bundle_, next_++)) : Value();
      if (!blob) fail("a part of the files is missing from the store, or was changed there");
      pending_.erase(0, std::exchange(taken_, 0));
      pending_ += *blob;
    }
    return pending_.substr(std::exchange(taken_, taken_ + size), size);
  }

  template <class T>
  T get() {
    return Reader(read(sizeof(T))).get<T>();
  }

 private:
  Store& store_;
  const Bundle& bundle_;
  std::int64_t next_ = 0;
  std::string pending_;
  std::size_t taken_ = 0;
};

// Makes the folders on the way. None may be a link, which could lead anywhere.
fs::path place_within(const fs::path& folder, const std::string& name) {
  fs::path place = folder;
  const std::vector<std::string> parts = split(name, '/');
  const auto is_odd = [](const std::string& part) {
    return part.empty() || part == "." || part == ".." || part.find('\0') != std::string::npos;
  };
  if (parts.empty() || std::ranges::any_of(parts, is_odd)) fail("the path '", name, "' would lie outside its folder");
  for (const std::string& part : parts) {
    fs::create_directories(place);
    place /= part;
    if (fs::is_symlink(place)) fail(place.string(), " is a link, so nothing is written through it");
  }
  return place;
}

}  // namespace

Packer::Packer(Store& store) : store_(store), bundle_{to_hex(random_bytes(12))} {
  write(Writer().put(kVersion).bytes());
}

Packer::~Packer() {
  try {
    remove(store_, bundle_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the error that left it unfinished is on its way.
  }
}

void Packer::add(const std::string& name, const fs::path& path) {
  if (fs::is_directory(path))
    return write(Writer().put(Entry{Kind::folder, static_cast<std::uint32_t>(name.size())}).bytes() + name);
  std::ifstream file(path, std::ios::binary);
  if (!file) fail_errno("cannot open " + path.string());
  add(name, file, fs::file_size(path), (fs::status(path).permissions() & fs::perms::owner_exec) != fs::perms::none);
}

void Packer::add(const std::string& name, std::istream& content, std::uint64_t size, bool executable) {
  const Entry entry{executable ? Kind::program : Kind::file, static_cast<std::uint32_t>(name.size()), size};
  write(Writer().put(entry).bytes() + name);
  for (std::string block; size > 0; size -= block.size()) {
    block.resize(std::min<std::uint64_t>(size, kBlobBytes));
    if (!content.read(block.data(), std::ssize(block))) fail("cannot read all of ", name, "; did it just change?");
    write(block);
  }
}

void Packer::write(std::string_view bytes) {
  pending_ += bytes;
  if (pending_.size() >= kBlobBytes) flush();
}

void Packer::flush() { store_.put(Table::blobs, key_of(bundle_, bundle_.blobs++), std::exchange(pending_, {})); }

Bundle Packer::finish() {
  pending_ += Writer().put(Entry{}).bytes();
  flush();
  return std::exchange(bundle_, {});
}

std::vector<std::string> list_files(const fs::path& folder, const std::vector<std::string>& excluded,
                                    const std::function<bool(const fs::directory_entry&)>& is_wanted) {
  std::vector<std::string> names;
  std::uint64_t bytes = 0;
  for (fs::recursive_directory_iterator walk(folder, fs::directory_options::follow_directory_symlink), end; walk != end;
       ++walk) {
    const fs::path name = walk->path().lexically_relative(folder);
    const auto matches = [&](const std::string& pattern) {
      const std::string plain = (fs::path(pattern) / "").lexically_normal().parent_path();
      return fnmatch(plain.c_str(), name.filename().c_str(), 0) == 0 || fnmatch(plain.c_str(), name.c_str(), 0) == 0;
    };
    if (std::ranges::any_of(excluded, matches) || (is_wanted && !is_wanted(*walk))) {
      walk.disable_recursion_pending();
      continue;
    }
    if (walk.depth() == kMaxDepth)
      fail(name.string(), " lies more than ", kMaxDepth, " folders deep; is a link a loop?");
    if (walk->is_regular_file()) bytes += walk->file_size();
    if (walk->is_regular_file() || (walk->is_directory() && fs::is_empty(*walk))) names.push_back(name);
    if (bytes > kMaxBundleBytes || names.size() > kMaxBundleFiles) {
      fail(folder.string(), " holds more than ", kMaxBundleBytes / kMiB, " MiB or ", kMaxBundleFiles, " files");
    }
  }
  std::ranges::sort(names);
  return names;
}

std::vector<std::string> unpack(Store& store, const Bundle& bundle, const fs::path& folder, const fs::path& inside) {
  Stream stream(store, bundle);
  if (stream.get<std::uint32_t>() > kVersion) fail("these files were stored by a newer Covey");
  fs::create_directories(folder);
  std::vector<std::string> names;
  for (Entry entry; (entry = stream.get<Entry>()).kind != Kind::end;) {
    if (entry.kind > Kind::folder || entry.name_bytes > kMaxNameBytes || names.size() > kMaxBundleFiles)
      fail("the files in the store are damaged");
    const fs::path place =
        place_within(folder, names.emplace_back((inside / "").string() + stream.read(entry.name_bytes)));
    if (entry.kind == Kind::folder) {
      fs::create_directories(place);
      continue;
    }
    OutputFile file(place);
    for (std::uint64_t at = 0; at < entry.bytes; at += kBlobBytes)
      file.write(stream.read(std::min<std::uint64_t>(entry.bytes - at, kBlobBytes)));
    file.flush();
    if (entry.kind == Kind::program) fs::permissions(place, fs::perms::owner_exec, fs::perm_options::add);
  }
  return names;
}

void remove(Store& store, const Bundle& bundle) {
  for (std::int64_t index = 0; index < bundle.blobs; ++index) store.put(Table::blobs, key_of(bundle, index), {});
}

}  // namespace covey::store
