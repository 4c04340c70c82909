#include <sqlite3.h>

#include <mutex>

#include "base/text.h"
#include "store/embedded.h"

namespace covey::store {
namespace {

constexpr int kVersion = 1;

using Rows = std::vector<std::vector<std::string>>;

class Sqlite final : public Store {
 public:
  explicit Sqlite(std::string path) : path_(std::move(path)) {
    sqlite3* opened = nullptr;
    const int result = sqlite3_open(path_.c_str(), &opened);
    database_.reset(opened, sqlite3_close);
    check(result);
    if (parse_number<int>(run("PRAGMA user_version").at(0).at(0)) > kVersion)
      fail(path_, " was written by a newer Covey");
    run("PRAGMA auto_vacuum = FULL");
    run("PRAGMA journal_mode = WAL");
    run("CREATE TABLE IF NOT EXISTS records (name BLOB PRIMARY KEY, value BLOB, lease TEXT)");
    run(cat("PRAGMA user_version = ", kVersion));
    for (const auto& row : run("SELECT name, lease, value FROM records WHERE lease IS NOT NULL"))
      leases_.emplace(row[0], Leased{Deadline(parse_number<double>(row[1]).value_or(0)), row[2]});
  }

  Value get(Table table, const std::string& key) override {
    const auto lock = enter();
    return read(name_of(table, key));
  }

  void put(Table table, const std::string& key, const Value& value, double lease) override {
    const auto lock = enter();
    write(table, key, value, lease);
  }

  bool swap(Table table, const std::string& key, const Value& expected, const Value& desired, double lease) override {
    const auto lock = enter();
    if (read(name_of(table, key)) != expected) return false;
    write(table, key, desired, lease);
    return true;
  }

  Listing list(Table table, const std::string& prefix) override {
    const auto lock = enter();
    const std::string first = name_of(table, prefix);
    Listing records;
    for (auto& row : run("SELECT name, value FROM records WHERE name >= ? AND name < ?", {first, first + '\xff'}))
      records[row[0].substr(1)] = std::move(row[1]);
    return records;
  }

 private:
  // Leased records are cached in memory, because idle agents keep reading them.
  struct Leased {
    Deadline end;
    std::string value;
  };

  static std::string name_of(Table table, const std::string& key) { return cat(static_cast<int>(table), key); }

  std::unique_lock<std::mutex> enter() {
    std::unique_lock lock(mutex_);
    std::erase_if(leases_, [&](const auto& lease) {
      if (!lease.second.end.passed()) return false;
      run("DELETE FROM records WHERE name = ?", {lease.first});
      return true;
    });
    return lock;
  }

  Value read(const std::string& name) {
    if (const auto found = leases_.find(name); found != leases_.end()) return found->second.value;
    Rows rows = run("SELECT value FROM records WHERE name = ?", {name});
    return rows.empty() ? Value() : std::move(rows[0][0]);
  }

  void write(Table table, const std::string& key, const Value& value, double lease) {
    const std::string name = name_of(table, key);

    // Leased records are written again soon, and blobs reach the disk with the record that names them, so neither needs
    // a full sync.
    run(lease > 0 || table == Table::blobs ? "PRAGMA synchronous = NORMAL" : "PRAGMA synchronous = FULL");
    if (!value) {
      run("DELETE FROM records WHERE name = ?", {name});
    } else if (lease > 0) {
      run("REPLACE INTO records VALUES (?, ?, ?)", {name, *value, cat(lease)});
    } else {
      run("REPLACE INTO records VALUES (?, ?, NULL)", {name, *value});
    }
    leases_.erase(name);
    if (value && lease > 0) leases_.emplace(name, Leased{Deadline(lease), *value});
  }

  Rows run(const std::string& text, std::initializer_list<std::string_view> values = {}) {
    sqlite3_stmt* prepared = nullptr;
    check(sqlite3_prepare_v2(database_.get(), text.c_str(), -1, &prepared, nullptr));
    const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement(prepared, sqlite3_finalize);
    for (int index = 0; const std::string_view value : values)
      check(sqlite3_bind_blob64(prepared, ++index, value.data(), value.size(), SQLITE_STATIC));
    Rows rows;
    int result = 0;
    while ((result = sqlite3_step(prepared)) == SQLITE_ROW) {
      auto& row = rows.emplace_back(sqlite3_column_count(prepared));
      for (int column = 0; column < std::ssize(row); ++column) {
        if (const void* bytes = sqlite3_column_blob(prepared, column))
          row[column].assign(static_cast<const char*>(bytes), sqlite3_column_bytes(prepared, column));
      }
    }
    check(result);
    return rows;
  }

  void check(int result) const {
    if (result != SQLITE_OK && result != SQLITE_DONE)
      throw Unavailable(cat("the store in ", path_, ": ", sqlite3_errmsg(database_.get())));
  }

  std::string path_;
  std::shared_ptr<sqlite3> database_;
  std::mutex mutex_;
  std::map<std::string, Leased> leases_;
};

}  // namespace

std::shared_ptr<Store> open_sqlite(const std::string& path) { return std::make_shared<Sqlite>(path); }

}  // namespace covey::store
