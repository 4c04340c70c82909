#include "store/sealed.h"

#include <atomic>

#include "base/digest.h"
#include "base/log.h"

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
    if (value->size() > kMaxValueBytes / 2)
      fail("a record of ", value->size(), " bytes is too large for the store; the limit is ", kMaxValueBytes / 2);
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

}  // namespace covey::store
