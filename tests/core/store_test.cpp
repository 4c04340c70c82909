#include <fstream>

#include "base/bytes.h"
#include "base/digest.h"
#include "base/environment.h"
#include "base/files.h"
#include "net/doors.h"
#include "ranks.h"
#include "store/bundle.h"
#include "store/connect.h"
#include "store/embedded.h"
#include "store/url.h"

namespace covey::store {
namespace {

namespace fs = std::filesystem;
using test::error_of;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

// tests/system/test_cluster.py runs these again with TEST_IGNITE set.
std::vector<std::string> kinds() {
  if (get_variable("TEST_IGNITE")) return {"Ignite"};
  return {"Embedded", "EmbeddedWithTls"};
}

class Stores : public testing::TestWithParam<std::string> {
 protected:
  Stores() {
    if (!url_.empty()) return;
    server_ = std::make_unique<Server>(open_sqlite(":memory:"), net::listen_for_peers(true, {}), secret_);
    url_ = cat(net::kLoopback, ":", server_->port());
  }

  [[nodiscard]] std::shared_ptr<Store> open() const { return connect(url_, secret_); }

  net::Secret secret_{"key", GetParam() == "EmbeddedWithTls"};
  std::string url_ = get_variable("TEST_IGNITE").value_or("");
  std::unique_ptr<Server> server_;
};

INSTANTIATE_TEST_SUITE_P(, Stores, testing::ValuesIn(kinds()), [](const auto& kind) { return kind.param; });

TEST_P(Stores, KeepAnyBytesInEachTableApart) {
  const auto store = open();
  const std::string large = random_bytes(kMiB);
  store->put(Table::blobs, "plain/a", large);
  store->put(Table::live, "plain/a", "");
  store->put(Table::live, "plain/b '\"; --", std::string("\0x", 2));
  store->put(Table::live, "plainer", "other");
  EXPECT_EQ(open()->get(Table::blobs, "plain/a"), large);
  EXPECT_EQ(store->get(Table::history, "plain/a"), std::nullopt);
  EXPECT_THAT(store->list(Table::live, "plain/"),
              ElementsAre(Pair("plain/a", ""), Pair("plain/b '\"; --", std::string("\0x", 2))));
  store->put(Table::live, "plain/a", {});
  EXPECT_EQ(store->get(Table::live, "plain/a"), std::nullopt);
}

TEST_P(Stores, SwapOnlyWhatIsExpected) {
  const auto store = open();
  EXPECT_FALSE(store->swap(Table::live, "swapped", "a", "b"));
  EXPECT_TRUE(store->swap(Table::live, "swapped", {}, "a"));
  EXPECT_FALSE(store->swap(Table::live, "swapped", {}, "a"));
  EXPECT_FALSE(store->swap(Table::live, "swapped", "b", {}));
  EXPECT_TRUE(store->swap(Table::live, "swapped", "a", "b"));
  EXPECT_TRUE(store->swap(Table::live, "swapped", "b", {}));
  EXPECT_EQ(store->get(Table::live, "swapped"), std::nullopt);
}

TEST_P(Stores, LoseNoUpdateAmongManyWriters) {
  const auto errors = test::on_threads(4, [&](int writer) {
    const auto store = open();
    for (int round = 0; round < 25; ++round) {
      const std::string mark = cat("<", writer, " ", round, ">");
      update(*store, Table::live, "marks", [&](const Value& marks) {
        return marks.value_or("").find(mark) == std::string::npos ? marks.value_or("") + mark : marks;
      });
    }
  });
  EXPECT_THAT(errors, testing::Each(""));
  EXPECT_EQ(std::ranges::count(open()->get(Table::live, "marks").value_or(""), '<'), 100);
}

TEST_P(Stores, EndALeaseUnlessItIsRenewed) {
  const auto store = open();
  for (const char* key : {"lease/kept", "lease/dropped"}) ASSERT_TRUE(store->swap(Table::live, key, {}, "held", 2));
  ASSERT_TRUE(store->swap(Table::live, "lease/kept", "held", "held", 600));
  for (const Deadline patience(60); store->get(Table::live, "lease/dropped") && !patience.passed();)
    std::this_thread::sleep_for(Seconds(0.1));
  EXPECT_THAT(store->list(Table::live, "lease/"), ElementsAre(Pair("lease/kept", "held")));
  EXPECT_TRUE(store->swap(Table::live, "lease/dropped", {}, "taken over"));
}

TEST_P(Stores, IgnoreWhatWasMovedOrChanged) {
  const auto store = open();
  const auto raw = connect_unsealed(url_, secret_);
  store->put(Table::live, "sealed/a", "secret");
  std::string stored = raw->get(Table::live, "sealed/a").value_or("");
  EXPECT_THAT(stored, testing::Not(HasSubstr("secret")));
  raw->put(Table::live, "sealed/b", stored);
  stored.back() ^= 1;
  raw->put(Table::live, "sealed/a", stored);
  EXPECT_TRUE(store->list(Table::live, "sealed/").empty());
  EXPECT_TRUE(store->swap(Table::live, "sealed/a", {}, "mended"));
}

TEST(Sqlite, KeepsRecordsAndRestartsLeases) {
  const TemporaryFolder folder;
  open_sqlite(folder.path() / "db")->put(Table::live, "leased", "x", 600);
  EXPECT_EQ(open_sqlite(folder.path() / "db")->get(Table::live, "leased"), "x");
  std::ofstream(folder.path() / "other") << std::string(4096, 'x');
  EXPECT_THAT(error_of([&] { open_sqlite(folder.path() / "other"); }), HasSubstr("not a database"));
}

TEST(Urls, AreReadOrExplained) {
  const Url url = Url::parse(" Ignite://us%40er:p@ss@a,[::1]:7, c:9/name?ca=x.pem ");
  EXPECT_EQ(cat(url.user, " ", url.password, " ", url.text()), "us@er p@ss ignites://a:10800,[::1]:7,c:9/name");
  EXPECT_EQ(Url::parse("desk").text(), "covey://desk:29400");
  for (const auto& [text, words] : std::map<std::string, std::string>{{"http://a", "choose from covey, ignite"},
                                                                      {"a,b", "ignite://"},
                                                                      {"ignite://a:0", "from 1 to 65535"},
                                                                      {"ignite://a?tls=1", "choose from ca"}})
    EXPECT_THAT(error_of([&] { Url::parse(text); }), HasSubstr(words));
}

TEST(Bundles, CannotWriteOutsideTheirFolder) {
  const auto store = open_sqlite(":memory:");
  const TemporaryFolder outer;
  const fs::path inner = outer.path() / "inner";
  fs::create_directory(inner);
  fs::create_directory_symlink(outer.path(), inner / "link");
  fs::create_symlink(outer.path() / "escaped", inner / "file");
  for (const std::string& name :
       {std::string("../escaped"), (outer.path() / "escaped").string(), std::string("a/../../escaped"),
        std::string("link/escaped"), std::string("file"), std::string(), std::string("..\0x/escaped", 12)}) {
    Packer packer(*store);
    std::istringstream content("x");
    packer.add(name, content, 1);
    EXPECT_THAT(error_of([&] { unpack(*store, packer.finish(), inner); }),
                testing::AnyOf(HasSubstr("the path"), HasSubstr("link")))
        << name;
    EXPECT_FALSE(fs::exists(outer.path() / "escaped")) << name;
  }
}

TEST(Bundles, CarryFilesOfSeveralBlobsAndRefuseALoop) {
  const auto store = open_sqlite(":memory:");
  const TemporaryFolder from;
  const TemporaryFolder to;
  const std::string large = random_bytes(3 * kMiB + 1);
  replace_file(from.path() / "large", large);
  fs::create_symlink("large", from.path() / "linked");
  Packer packer(*store);
  for (const std::string& name : list_files(from.path(), {})) packer.add(name, from.path() / name);
  const Bundle bundle = packer.finish();
  EXPECT_THAT(unpack(*store, bundle, to.path()), ElementsAre("large", "linked"));
  EXPECT_EQ(read_file(to.path() / "linked", 4 * kMiB), large);
  remove(*store, bundle);
  EXPECT_TRUE(store->list(Table::blobs, "").empty());
  fs::create_directory_symlink(".", from.path() / "loop");
  EXPECT_THAT(error_of([&] { list_files(from.path(), {}); }), HasSubstr("loop"));
  EXPECT_THAT(list_files(from.path(), {"loop/", "l*d"}), ElementsAre("large"));
}

}  // namespace
}  // namespace covey::store
