#include "store/store.h"

#include <atomic>
#include <thread>

#include "base/digest.h"
#include "base/log.h"
#include "store/embedded.h"
#include "store/ignite.h"

namespace covey::store {
namespace {

constexpr char kSealVersion = 1;

class Sealed final : public Store {
 public:
  Sealed(std::shared_ptr<Store> store, std::string key) : store_(std::move(store)), key_(std::move(key)) {}

  Value get(Table table, const std::string& key) override { return open(table, key, store_->get(table, key)); }

  void put(Table table, const std::string& key, const Value& value, double lease) override {
    store_->put(table, key, close(table, key, value), lease);
  }

  bool swap(Table table, const std::string& key, const Value& expected, const Value& desired, double lease) override {
    const Value stored = store_->get(table, key);
    return open(table, key, stored) == expected && store_->swap(table, key, stored, close(table, key, desired), lease);
  }

  Listing list(Table table, const std::string& prefix) override {
    Listing records;
    for (auto& [key, stored] : store_->list(table, prefix)) {
      if (Value value = open(table, key, std::move(stored))) records[key] = std::move(*value);
    }
    return records;
  }

  std::string own_address() override { return store_->own_address(); }

 private:
  static std::string label(Table table, const std::string& key) { return cat(static_cast<int>(table), "/", key); }

  [[nodiscard]] Value close(Table table, const std::string& key, const Value& value) const {
    if (!value) return value;
    if (value->size() > kMaxValueBytes / 2) fail("a record of ", value->size(), " bytes is too large for the store");
    return kSealVersion + seal(key_, label(table, key), *value);
  }

  Value open(Table table, const std::string& key, const Value& stored) {
    if (!stored) return stored;
    Value value;
    if (stored->starts_with(kSealVersion)) value = unseal(key_, label(table, key), std::string_view(*stored).substr(1));
    if (!value && !warned_.exchange(true))
      log("the store holds a record that was not written with this cluster key; such records are ignored");
    return value;
  }

  std::shared_ptr<Store> store_;
  std::string key_;
  std::atomic<bool> warned_ = false;
};

}  // namespace

std::shared_ptr<Store> sealed(std::shared_ptr<Store> store, std::string key) {
  return std::make_shared<Sealed>(std::move(store), std::move(key));
}

std::shared_ptr<Store> connect(const std::string& url, const net::Secret& secret) {
  return sealed(connect_unsealed(url, secret), secret.key);
}

std::shared_ptr<Store> connect_unsealed(const std::string& url, const net::Secret& secret) {
  const Url parsed = Url::parse(url);
  return parsed.is_ignite ? connect_ignite(parsed) : connect_embedded(parsed.nodes.front(), secret);
}

Value update(Store& store, Table table, const std::string& key, const std::function<Value(const Value&)>& change) {
  constexpr double kPatience = 30;
  constexpr double kLongestPause = 0.25;
  double pause = 0.01;
  for (const Deadline deadline(kPatience); !deadline.passed(); pause = std::min(2 * pause, kLongestPause)) {
    const Value before = store.get(table, key);
    Value after = change(before);
    if (after == before || store.swap(table, key, before, after)) return after;
    // Writers that all tried again at once would keep spoiling each other's tries.
    std::this_thread::sleep_for(Seconds(pause * static_cast<std::uint8_t>(random_bytes(1)[0]) / 256));
  }
  throw Unavailable(cat("the record ", key, " kept changing for ", kPatience, " s"));
}

}  // namespace covey::store
