#pragma once

#include "store/ignite_client.h"

/// Reads and writes an Apache Ignite cache as a data set.
namespace covey::store::ignite {

/// Set in every task of `covey submit --cache`.
constexpr const char* kCacheVariable = "IGNITE_DATASET_CACHE_NAME";

/// A node, and the partitions of which it has the primary copy.
struct Holder {
  std::vector<std::string> addresses;  ///< These are host names as well as numeric addresses.
  int port = 0;
  std::vector<int> partitions;
};

struct Part {
  std::vector<Row> rows;  ///< In the order of their keys.
  bool is_whole = true;
  bool is_spread = false;  ///< The job's workers each read a part, even if this task does not.
};

/// Whether `source` begins with ignite:// or ignites://.
bool names_cache(std::string_view source);

class Cache {
 public:
  /// `source` is ignite://HOSTS/NAME; or NAME or ignite:///NAME, for a cache of the cluster in COVEY_CLUSTER.
  explicit Cache(const std::string& source);
  Cache(const std::string& name, Url cluster);

  [[nodiscard]] const std::string& name() const { return name_; }
  std::vector<Holder> holders();
  /// Reads the whole cache. In a worker that `covey submit --cache` put beside a node, it reads that node's partitions.
  Part read();
  /// Stores `count` rows, each with its index as the key. It refuses a cache that is not empty, unless `replace`.
  void fill(std::int64_t count, const std::function<Fields(std::int64_t index)>& make_row, bool replace);

 private:
  [[noreturn]] void refuse_as_missing() const;

  std::string name_;
  Url url_;
  IgniteClient client_{url_};
};

/// Returns the environment variables that tell a worker which partitions to read.
std::map<std::string, std::string> variables_for(const Holder& holder, const std::string& address);

}  // namespace covey::store::ignite
