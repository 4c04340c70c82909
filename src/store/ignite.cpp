#include "store/ignite.h"

#include <array>
#include <mutex>

#include "base/digest.h"
#include "store/ignite_client.h"

namespace covey::store {
namespace {

using ignite::Operation;

class Ignite final : public Store {
 public:
  explicit Ignite(const Url& url) : client_(url), name_(url.name.empty() ? "covey" : url.name) {}

  Value get(Table table, const std::string& key) override {
    const std::string answer = ask(Operation::get, table, key, {});
    Reader reader(answer);
    const Value stored = ignite::read_plain(reader);
    return stored ? decode(table, *stored) : stored;
  }

  void put(Table table, const std::string& key, const Value& value, double lease) override {
    ask(value ? Operation::put : Operation::remove_key, table, key, {&value}, lease);
  }

  bool swap(Table table, const std::string& key, const Value& expected, const Value& desired, double lease) override {
    if (!expected && !desired) return !get(table, key);
    const Operation operation = !expected ? Operation::put_if_absent
                                : desired ? Operation::replace_if_equals
                                          : Operation::remove_if_equals;
    // A retried swap fails if its first try succeeded, so finding the desired value counts as success.
    return ask(operation, table, key, {&expected, &desired}, lease) == "\1" || (desired && get(table, key) == desired);
  }

  Listing list(Table table, const std::string& prefix) override {
    Listing records;
    for (const ignite::Row& row : in_cache(table, [&] { return client_.scan(cache_of(table)); })) {
      if (row.key.size() == 1 && row.value.size() == 1 && row.key[0].bytes.starts_with(prefix))
        records[row.key[0].bytes] = decode(table, row.value[0].bytes);
    }
    return records;
  }

  std::string own_address() override {
    const std::scoped_lock lock(mutex_);
    return client_.own_address();
  }

 private:
  [[nodiscard]] std::string cache_of(Table table) const {
    return name_ + std::array{"_live", "_history", "_blobs"}.at(static_cast<std::size_t>(table));
  }

  // Records that may be swapped are text, since Ignite compares arrays by identity.
  static std::string decode(Table table, const std::string& stored) {
    return table == Table::blobs ? stored : from_hex(stored).value_or("");
  }

  template <class Action>
  std::invoke_result_t<Action> in_cache(Table table, Action action) {
    const std::scoped_lock lock(mutex_);
    try {
      return action();
    } catch (const ignite::NoSuchCache&) {
      client_.create_cache(cache_of(table), true);
    }
    try {
      return action();
    } catch (const ignite::NoSuchCache& error) {
      throw Unavailable(error.what());
    }
  }

  std::string ask(Operation operation, Table table, const std::string& key, std::initializer_list<const Value*> values,
                  double lease = 0) {
    Writer request = ignite::IgniteClient::about(cache_of(table), lease);
    ignite::write_text(request, key);
    for (const Value* value : values) {
      if (*value && table == Table::blobs) ignite::write_field(request, {"", DType::uint8, true, **value});
      if (*value && table != Table::blobs) ignite::write_text(request, to_hex(**value));
    }
    return in_cache(table, [&] { return client_.ask(operation, request); });
  }

  std::mutex mutex_;
  ignite::IgniteClient client_;
  std::string name_;
};

}  // namespace

std::shared_ptr<Store> connect_ignite(const Url& url) { return std::make_shared<Ignite>(url); }

}  // namespace covey::store
