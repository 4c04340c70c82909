#include "store/cache.h"

#include <array>

#include "base/digest.h"
#include "base/environment.h"

namespace covey::store::ignite {
namespace {

constexpr const char* kHostVariable = "IGNITE_DATASET_HOST";
constexpr const char* kPortVariable = "IGNITE_DATASET_PORT";
constexpr const char* kPartitionsVariable = "COVEY_PARTITIONS";

bool has_hosts(const std::string& source) { return names_cache(source) && source.find(":///") == std::string::npos; }

Url url_in(const std::string& source) {
  const auto text = has_hosts(source) ? source : get_variable("COVEY_CLUSTER");
  if (!text || !names_cache(*text))
    fail("no Ignite is known for the cache '", source, "'; write ignite://HOST/NAME, or set COVEY_CLUSTER");
  return Url::parse(*text);
}

std::string name_in(const std::string& source) {
  if (has_hosts(source)) return Url::parse(source).name;
  return names_cache(source) ? source.substr(source.find(":///") + 4) : source;
}

// Returns a sort key: integers are ordered by their value, and anything else by its bytes.
std::pair<std::int64_t, std::string> rank_of(const Fields& key) {
  if (key.size() == 1 && !key[0].is_array && key[0].dtype == DType::int64)
    return {Reader(key[0].bytes).get<std::int64_t>(), ""};
  if (key.size() == 1 && !key[0].is_array && key[0].dtype == DType::int32)
    return {Reader(key[0].bytes).get<std::int32_t>(), ""};
  std::string bytes;
  for (const Field& field : key) bytes += field.bytes;
  return {0, bytes};
}

std::map<std::string, Holder> read_endpoints(const std::string& answer) {
  Reader reader(answer);
  reader.get<std::int64_t>();
  std::map<std::string, Holder> nodes;
  for (std::size_t left = read_count(reader); left > 0; --left) {
    Holder& node = nodes[to_hex(reader.get_raw(2 * sizeof(std::int64_t)))];
    node.port = reader.get<std::int32_t>();
    node.addresses.resize(read_count(reader));
    for (std::string& address : node.addresses) address = read_plain(reader).value_or("");
  }
  return nodes;
}

}  // namespace

bool names_cache(std::string_view source) {
  return lower(source).starts_with("ignite://") || lower(source).starts_with("ignites://");
}

Cache::Cache(const std::string& source) : Cache(name_in(source), url_in(source)) {}

Cache::Cache(const std::string& name, Url cluster) : name_(name), url_(std::move(cluster)) {
  if (name.empty()) fail("the address ", url_.text(), " names no cache; write ignite://HOST/NAME");
  if (!url_.is_ignite) fail("a cache needs Ignite, and the cluster is ", url_.text());
}

void Cache::refuse_as_missing() const { fail("Ignite has no cache '", name_, "'; covey load makes one"); }

std::vector<Holder> Cache::holders() {
  constexpr std::int64_t kLatest = -1;
  try {
    client_.ask(Operation::get_size, IgniteClient::about(name_).put<std::int32_t>(0));
  } catch (const NoSuchCache&) {
    refuse_as_missing();
  }
  auto nodes = read_endpoints(client_.ask(Operation::node_endpoints, Writer().put(kLatest).put(kLatest)));
  const std::string answer = client_.ask(Operation::partitions, Writer().put<std::int32_t>(1).put(cache_id(name_)));
  Reader reader(answer);
  reader.get_raw(sizeof(std::int64_t) + sizeof(std::int32_t));  // The topology's version.
  if (read_count(reader) != 1 || reader.get<std::uint8_t>() == 0)
    fail("Ignite does not say where the partitions of '", name_, "' are; it must be partitioned in the default way");
  for (std::size_t left = read_count(reader); left > 0; --left) {
    reader.get<std::int32_t>();
    reader.get_raw(read_count(reader) * 2 * sizeof(std::int32_t));  // Which fields of its keys decide.
  }
  std::vector<Holder> holders(read_count(reader));
  for (Holder& holder : holders) {
    const std::string id = read_plain(reader).value_or("");
    if (!nodes.contains(id)) throw Unavailable("Ignite's nodes are changing");
    holder = nodes[id];
    holder.partitions.resize(read_count(reader));
    for (int& partition : holder.partitions) partition = reader.get<std::int32_t>();
    std::ranges::sort(holder.partitions);
  }
  std::ranges::sort(holders, {}, &Holder::partitions);
  return holders;
}

Part Cache::read() {
  const auto listed = get_variable(kCacheVariable) == name_ ? get_variable(kPartitionsVariable) : std::nullopt;
  Url url = url_;
  if (const auto host = get_variable(kHostVariable); host && listed) {
    const int port = parse_number<int>(get_variable(kPortVariable).value_or("")).value_or(0);
    url.nodes.insert(url.nodes.begin(), {*host, port});
  }
  IgniteClient client(url);
  Part part{.is_whole = !listed, .is_spread = get_variable(kCacheVariable) == name_};
  for (const std::string& text : split(listed.value_or("-1"), ',')) {
    const auto partition = parse_number<int>(text);
    if (!partition) fail(kPartitionsVariable, " holds '", text, "', which is not a partition number");
    try {
      std::ranges::move(client.scan(name_, *partition), std::back_inserter(part.rows));
    } catch (const NoSuchCache&) {
      refuse_as_missing();
    }
  }
  std::ranges::sort(part.rows, {}, [](const Row& row) { return rank_of(row.key); });
  return part;
}

void Cache::fill(std::int64_t count, const std::function<Fields(std::int64_t)>& make_row, bool replace) {
  client_.create_cache(name_, false);
  const std::string size = client_.ask(Operation::get_size, IgniteClient::about(name_).put<std::int32_t>(0));
  if (const auto held = Reader(size).get<std::int64_t>(); held > 0) {
    if (!replace) fail("the cache '", name_, "' holds ", held, " entries already; --replace drops them");
    client_.ask(Operation::remove_all, IgniteClient::about(name_));
  }
  for (std::int64_t index = 0; index < count;) {
    Writer entries;
    std::int32_t taken = 0;
    for (; index < count && entries.bytes().size() < kMiB; ++index, ++taken) {
      write_field(entries, {"", DType::int64, false, Writer().put(index).bytes()});
      write_map(entries, make_row(index));
    }
    client_.ask(Operation::put_all,
                IgniteClient::about(name_).put(taken).put_raw(entries.bytes().data(), entries.bytes().size()));
  }
}

std::map<std::string, std::string> variables_for(const Holder& holder, const std::string& address) {
  return {{kHostVariable, address},
          {kPortVariable, cat(holder.port)},
          {"IGNITE_DATASET_LOCAL", "true"},
          {kPartitionsVariable, join(holder.partitions, ",")}};
}

}  // namespace covey::store::ignite
