#pragma once

#include "covey/group.h"
#include "server/client.h"
#include "server/server.h"

namespace covey::server {

/// A process's part in its job's servers, which outlasts any one optimizer.
///
/// Standalone servers end when their last connection does, so this keeps one open to each. Servers within the process
/// stay until the other workers have left them.
class Presence final : public net::ProgressEngine::Extension {
 public:
  static Presence& of(const Group& group);
  explicit Presence(net::ProgressEngine& engine) : engine_(engine) {}

  /// Returns the job's standalone servers, once they are up.
  std::vector<Endpoint> servers_apart();
  /// Collective. Starts a server within each of those ranks.
  std::vector<Endpoint> servers_beside(const Group& group, std::span<const int> ranks);
  /// Starts a server for that table alone, on `port` or, if that is 0, on any. Returns its port.
  int host(std::shared_ptr<Table> table, int port);
  /// Collective. Returns the endpoint of a server that runs within a rank of the group.
  static Endpoint endpoint_in(const Group& group, int rank, int port, const std::string& role);

  std::shared_ptr<Client> connect(std::span<const Endpoint> servers, bool shares_fate);
  void close(Ending ending) override;

 private:
  [[nodiscard]] Server::Settings settings_for(int port) const;

  net::ProgressEngine& engine_;
  std::vector<std::shared_ptr<Client>> attending_;
  std::vector<std::weak_ptr<Client>> clients_;
  std::unique_ptr<Server> own_;
  std::vector<std::unique_ptr<Server>> chiefs_;
};

}  // namespace covey::server
