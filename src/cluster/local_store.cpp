#include "cluster/local_store.h"

#include "base/text.h"
#include "net/doors.h"
#include "store/sealed.h"

namespace covey::cluster {

using store::Table;

LocalStore::LocalStore(const GroupOptions& settings, bool on_loopback, const std::string& gateway) {
  auto listeners = net::listen_for_peers(on_loopback, {settings.first_port, settings.last_port}, gateway);
  if (listeners.empty() && !gateway.empty()) listeners = net::listen_for_peers(on_loopback, {}, gateway);
  if (listeners.empty()) fail("every port of COVEY_PORTS=", settings.first_port, "-", settings.last_port, " is taken");
  const std::shared_ptr<store::Store> records = store::open_sqlite(":memory:");
  store_ = store::sealed(records, settings.key);
  server_ = std::make_unique<store::Server>(records, std::move(listeners), net::Secret{settings.key, settings.tls});
}

std::optional<Roster> LocalStore::roster() const {
  const store::Value text = store_->get(Table::live, keys_.roster);
  return text ? std::optional(decode_roster(*text)) : std::nullopt;
}

bool LocalStore::is_federated() const { return store_->get(Table::live, keys_.federated).has_value(); }

std::vector<Candidate> LocalStore::living_workers() const {
  std::vector<Candidate> living;
  for (const auto& [key, text] : store_->list(Table::live, keys_.candidates)) living.push_back(decode_candidate(text));
  return living;
}

void LocalStore::forget_workers() const {
  for (const auto& [key, text] : store_->list(Table::live, keys_.all)) {
    if (key != keys_.checkpoints) store_->put(Table::live, key, {});
  }
}

void LocalStore::offer_servers(const std::vector<std::string>& servers) const {
  store_->put(Table::live, keys_.servers, join(servers, ","));
}

}  // namespace covey::cluster
