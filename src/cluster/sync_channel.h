#pragma once

#include <functional>

#include "base/bytes.h"
#include "cluster/folder_tree.h"
#include "net/fd.h"

/// What the launcher and `covey sync` on a remote host say to each other, over ssh's standard streams.
namespace covey::cluster {

/// The host's first words, which set the rest apart from whatever a login script prints.
constexpr std::string_view kSyncGreeting = "\x1e covey sync 1\n";

/// Each begins a message of the launcher's, and is followed by a path.
enum class SyncRequest : std::uint8_t {
  open_copy,    ///< Choose a synced copy, which has a ledger.
  open_folder,  ///< Choose any other folder.
  list,         ///< Answered by a message for each item, and an empty one.
  time,
  digest,
  exists,
  get,
  put,
  remove,
  record,  ///< With a Standing, the item's stamp, and that of the launcher's item.
  remarks  ///< Answered by lines for the user, such as on what was set aside.
};

/// The state of an item in a synced copy, relative to the launcher's folder.
enum class Standing : std::uint8_t {
  changed,   ///< A job has written it since the last sync.
  agreed,    ///< The launcher has had it, or something later. A sync may replace or remove it.
  kept,      ///< The launcher did not take it, so a sync sets it aside before it sends another.
  inherited  ///< It was there before the copy had a ledger.
};

/// The connection has failed, and cannot be used again.
struct SyncBroken : Error {
  using Error::Error;
};

void put_item(Writer& message, const Item& item);
Item get_item(Reader& message);

class SyncChannel {
 public:
  /// `interrupt` is called between blocks and while it waits, and may throw.
  SyncChannel(net::Fd input, net::Fd output, std::function<void()> interrupt = {});

  void skip_to_greeting();
  void send(std::string_view message);
  std::string receive();

  /// Sends the item at `path` with its files, or else why it cannot.
  void send_item(const std::filesystem::path& root, const std::string& path);
  /// Writes the item's files in `folder`. After any error but SyncBroken, the channel is ready for the next message.
  Item receive_item(const std::filesystem::path& folder, const std::string& path);

 private:
  void wait_for(int fd, short event) const;
  std::string read(std::size_t size);

  net::Fd input_;
  net::Fd output_;
  std::function<void()> interrupt_;
};

}  // namespace covey::cluster
