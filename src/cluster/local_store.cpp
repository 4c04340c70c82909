#include "cluster/local_store.h"

#include "base/text.h"
#include "store/sealed.h"

namespace covey::cluster {

using store::Table;

LocalStore::LocalStore(const GroupOptions& settings, const std::string& key, bool on_loopback) {
  const net::Address address = on_loopback ? net::resolve(net::kLoopback, 0).front() : net::Address::any();
  net::Socket listener = net::Socket::listen(address, {settings.first_port, settings.last_port});
  if (!listener) fail("every port of COVEY_PORTS=", settings.first_port, "-", settings.last_port, " is taken");
  const std::shared_ptr<store::Store> records = store::open_sqlite(":memory:");
  store_ = store::sealed(records, key);
  server_ = std::make_unique<store::Server>(records, std::move(listener), net::Secret{key, settings.tls});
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
