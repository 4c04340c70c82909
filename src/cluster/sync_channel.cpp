#include "cluster/sync_channel.h"

#include <fcntl.h>

#include <fstream>

#include "base/elements.h"
#include "base/files.h"
#include "base/time.h"
#include "net/socket.h"

namespace covey::cluster {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kBlockBytes = kMiB;
constexpr std::size_t kMaxMessageBytes = 2 * kBlockBytes;
constexpr double kMaxSilentSeconds = 1800;  // A host says nothing while it checks a checkpoint's checksums.

// An item is sent as `item`, then `file` and its `data` for each file, and `end` with a problem or none.
enum class Part : char { item, file, data, end };

std::string part(Part kind, std::string_view text) { return static_cast<char>(kind) + std::string(text); }

}  // namespace

void put_item(Writer& message, const Item& item) {
  message.put(item.kind).put_text(item.path).put_text(item.stamp);
  message.put(item.modified).put(item.step).put(item.bytes).put(item.mode);
}

Item get_item(Reader& message) {
  Item item{message.get<Item::Kind>(),   message.get_text(),          message.get_text(),
            message.get<std::int64_t>(), message.get<std::int64_t>(), message.get<std::uint64_t>(),
            message.get<std::uint32_t>()};
  if (item.kind > Item::Kind::checkpoint) throw SyncBroken("an item is of no known kind");
  return item;
}

SyncChannel::SyncChannel(net::Fd input, net::Fd output, std::function<void()> interrupt)
    : input_(std::move(input)), output_(std::move(output)), interrupt_(std::move(interrupt)) {
  if (interrupt_) fcntl(output_.get(), F_SETFL, O_NONBLOCK);
}

void SyncChannel::wait_for(int fd, short event) const {
  std::array entry = {pollfd{.fd = fd, .events = event}};
  const Deadline deadline(kMaxSilentSeconds);
  do {
    if (!interrupt_) continue;  // The host's side ends when ssh does.
    interrupt_();
    if (deadline.passed()) throw SyncBroken(cat("it has been silent for ", kMaxSilentSeconds, " s"));
  } while (!net::poll_for(entry, 0.1));
}

std::string SyncChannel::read(std::size_t size) {
  std::string bytes(size, '\0');
  for (std::size_t at = 0; at < size;) {
    wait_for(input_.get(), POLLIN);
    const ssize_t count = ::read(input_.get(), &bytes[at], size - at);
    if (count == 0 || (count < 0 && errno != EINTR && errno != EAGAIN)) throw SyncBroken("the connection failed");
    at += std::max<ssize_t>(count, 0);
  }
  return bytes;
}

void SyncChannel::skip_to_greeting() {
  for (std::string heard; !heard.ends_with(kSyncGreeting); heard += read(1)) {
    if (heard.size() > kMaxMessageBytes) throw SyncBroken("it does not answer as this release of Covey does");
  }
}

void SyncChannel::send(std::string_view message) {
  Writer frame;
  for (std::string_view rest = frame.put_text(message).bytes(); !rest.empty();) {
    wait_for(output_.get(), POLLOUT);
    const ssize_t count = write(output_.get(), rest.data(), rest.size());
    if (count < 0 && errno != EINTR && errno != EAGAIN) throw SyncBroken("the connection failed");
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

std::string SyncChannel::receive() {
  const auto size = Reader(read(sizeof(std::uint32_t))).get<std::uint32_t>();
  if (size > kMaxMessageBytes) throw SyncBroken(cat("a message announces ", size, " bytes"));
  return read(size);
}

void SyncChannel::send_item(const fs::path& root, const std::string& path) {
  std::string problem;
  try {
    const fs::path place = place_within(root, path);
    const std::optional<Item> item = describe_item(root, path);
    if (!item) fail(place.string(), " is gone");
    // An open file keeps its content when the next save takes its name.
    std::map<std::string, std::ifstream> files;
    for (const std::string& name : files_of(root, *item)) {
      const fs::path file = place.parent_path() / name;
      if (!files.try_emplace(name, file, std::ios::binary).first->second) fail_errno("cannot open " + file.string());
    }
    Writer header;
    put_item(header, *item);
    send(part(Part::item, header.bytes()));
    std::string block(item->kind == Item::Kind::file ? std::min(item->bytes + 1, kBlockBytes) : kBlockBytes, '\0');
    for (auto& [name, file] : files) {
      send(part(Part::file, name));
      while (file.read(block.data(), std::ssize(block)) || file.gcount() > 0)
        send(part(Part::data, std::string_view(block).substr(0, file.gcount())));
      if (file.bad()) fail_errno("cannot read " + (place.parent_path() / name).string());
    }
  } catch (const SyncBroken&) {
    throw;
  } catch (const std::exception& error) {
    problem = error.what();
  }
  send(part(Part::end, problem));
}

Item SyncChannel::receive_item(const fs::path& folder, const std::string& path) {
  Item item;
  std::optional<OutputFile> file;
  std::string problem;
  for (Part kind = Part::item; kind != Part::end;) {
    const std::string message = receive();
    Reader reader(message);
    try {
      kind = reader.get<Part>();
      if (!problem.empty()) continue;
      if (kind == Part::item) item = get_item(reader);
      if (kind == Part::data && file) file->write(reader.rest());
      if (kind != Part::data && file) file->flush();
      if (kind == Part::end) problem = reader.rest();
      if (kind != Part::file) continue;
      const fs::path place = place_within(folder, std::string(reader.rest()));
      fs::create_directories(place.parent_path());
      file.emplace(place);
    } catch (const std::exception& error) {
      problem = error.what();
    }
  }
  file.reset();
  if (!problem.empty()) fail(problem);
  if (item.path != path) throw SyncBroken(cat("it sent ", item.path, " for ", path));
  const fs::path place = folder / fs::path(path).filename();
  if (item.kind == Item::Kind::link) fs::create_symlink(item.stamp, place);
  std::error_code unsupported;
  if (item.kind == Item::Kind::file) fs::permissions(place, fs::perms(item.mode) & fs::perms::all, unsupported);
  return item;
}

}  // namespace covey::cluster
