#include <malloc.h>

#include <filesystem>
#include <map>

#include "base/bytes.h"
#include "base/elements.h"
#include "base/files.h"
#include "group/discovery.h"
#include "net/handshake.h"
#include "net/link.h"
#include "ranks.h"

namespace covey::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;
using Variables = std::map<std::string, std::string>;

GroupOptions found_in(const Variables& variables) {
  return discover([&](const std::string& name) {
    return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
  });
}

std::string tf_config(const std::string& cluster, const std::string& type, const std::string& index) {
  return cat(R"({"cluster": {)", cluster, R"(}, "task": {"type": ")", type, R"(", "index": )", index, "}}");
}

std::string summary(const GroupOptions& options) {
  return cat(options.rank, "/", options.size, " at ", options.address, " ", options.port);
}

TEST(Discovery, FollowsTheOrderOfTheDesign) {
  Variables variables;
  EXPECT_EQ(found_in(variables).size, 1);
  variables = {{"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}, {"MASTER_ADDR", "m"}, {"MASTER_PORT", "9"}};
  EXPECT_EQ(summary(found_in(variables)), "1/2 at m 9");
  variables.insert({{"PMI_RANK", "2"}, {"PMI_SIZE", "3"}});
  EXPECT_EQ(summary(found_in(variables)), "2/3 at m 9");
  variables.insert({{"OMPI_COMM_WORLD_RANK", "3"}, {"OMPI_COMM_WORLD_SIZE", "4"}});
  EXPECT_EQ(summary(found_in(variables)), "3/4 at m 9");
  variables["CLUSTER_SPEC"] = tf_config(R"("workerpool0": ["v:1"], "workerpool1": ["w:1"])", "workerpool1", "0");
  EXPECT_EQ(summary(found_in(variables)), "1/2 at v 1");
  variables["TF_CONFIG"] = tf_config(R"("worker": ["t:5", "u:5"])", "worker", "0");
  EXPECT_EQ(summary(found_in(variables)), "0/2 at t 5");
  variables.insert({{"RANK", "4"}, {"WORLD_SIZE", "5"}});
  EXPECT_EQ(summary(found_in(variables)), "4/5 at m 9");
  variables.insert({{"COVEY_RANK", "5"}, {"COVEY_SIZE", "6"}, {"COVEY_ADDRESS", "[::1]:7"}});
  EXPECT_EQ(summary(found_in(variables)), "5/6 at ::1 7");
}

TEST(Discovery, ReadsEveryFormOfTfConfig) {
  const std::string cluster = R"("master": ["[::1]:1"], "worker": ["a:2", "b:2"])";
  const auto read = [](const std::string& json) { return found_in({{"TF_CONFIG", json}}); };
  EXPECT_EQ(summary(read(tf_config(cluster, "master", "0"))), "0/3 at ::1 1");
  EXPECT_EQ(summary(read(tf_config(cluster, "worker", R"("1")"))), "2/3 at ::1 1");
  EXPECT_EQ(summary(read(tf_config(cluster + R"(, "evaluator": ["e:3"])", "worker", "0"))), "1/3 at ::1 1");
  EXPECT_EQ(read(tf_config(cluster, "evaluator", "0")).role, Role::evaluator);
  EXPECT_EQ(read(tf_config(cluster + R"(, "evaluator": ["e:3"])", "evaluator", "0")).role, Role::evaluator);
  EXPECT_EQ(read("{}").size, 1);
}

TEST(Discovery, ABadFormNamesItsFieldAndNeverTrainsAlone) {
  const std::string workers = R"("worker": ["a:1", "b:1"])";
  const std::vector<std::pair<Variables, std::string>> cases = {
      {{{"TF_CONFIG", "{"}}, "TF_CONFIG is not JSON"},
      {{{"TF_CONFIG", tf_config(workers, "chief", "0")}}, "task.type is 'chief'"},
      {{{"TF_CONFIG", tf_config(workers, "worker", "2")}}, "task.index is 2"},
      {{{"TF_CONFIG", tf_config(workers, "worker", R"("one")")}}, "task.index"},
      {{{"TF_CONFIG", tf_config(R"("worker": ["a"])", "worker", "0")}}, "cluster.worker[0]"},
      {{{"TF_CONFIG", R"({"cluster": {"worker": ["a:1", "b:1"]}})"}}, "task.type is missing"},
      {{{"TF_CONFIG", R"({"sparseCluster": {"worker": {"1": "a:1"}}, "task": {"type": "worker", "index": 1}})"}},
       "sparseCluster"},
      {{{"RANK", "1"}}, "WORLD_SIZE is not"},
      {{{"RANK", "2"}, {"WORLD_SIZE", "2"}}, "RANK is '2'"},
      {{{"RANK", "1"}, {"WORLD_SIZE", "2"}}, "MASTER_ADDR is not"},
      {{{"COVEY_TIMEOUT", "soon"}}, "COVEY_TIMEOUT is 'soon'"}};
  for (const auto& entry : cases) EXPECT_THAT(error_of([&] { found_in(entry.first); }), HasSubstr(entry.second));
}

class Start : public testing::Test {
 protected:
  [[nodiscard]] GroupOptions options(int rank, int size) const {
    return {.rank = rank,
            .size = size,
            .address = net::kLoopback,
            .port = reserved.local_address().port(),
            .start_timeout = 5};
  }

  net::Socket reserved = net::Socket::reserve(net::resolve(net::kLoopback, 0).front(), {});
};

TEST_F(Start, DoubledAndMissingRanksAreNamed) {
  const auto errors = on_threads(3, [&](int thread) { init(options(std::min(thread, 1), 3)); });
  EXPECT_THAT(errors, Each(AllOf(HasSubstr("rank 1 is claimed by 2"), HasSubstr("rank 2 never came"))));
}

TEST_F(Start, ATakenPortIsNamed) {
  const auto holder = net::Socket::listen(net::resolve(net::kLoopback, 0).front());
  GroupOptions own = options(0, 2);
  own.port = holder.local_address().port();
  EXPECT_THAT(error_of([&] { init(own); }), HasSubstr(cat("port ", own.port)));
}

TEST_F(Start, AWrongKeyIsRefusedAndTheRightRankStillJoins) {
  const auto with_key = [&](int rank, const char* key) {
    GroupOptions own = options(rank, 2);
    own.key = key;
    init(own).barrier();
  };
  const auto errors = on_threads(2, [&](int rank) {
    if (rank == 1) {
      EXPECT_THAT(error_of([&] { with_key(1, "wrong"); }), HasSubstr("COVEY_KEY"));
    }
    with_key(rank, "right");
  });
  EXPECT_THAT(errors, Each(""));
}

TEST_F(Start, SilentAndGarbledCallersHoldNobodyUp) {
  const auto errors = on_threads(2, [&](int rank) {
    std::array<net::Socket, 2> strangers;
    for (net::Socket& stranger : strangers) {
      const auto address = net::resolve(net::kLoopback, options(0, 2).port).front();
      while (rank == 1 && !stranger) error_of([&] { stranger = net::Socket::connect(address, Deadline(1)); });
    }
    if (rank == 1) strangers[0].send_all(std::string(1000, '\xff'), Deadline(1));
    init(options(rank, 2)).barrier();
  });
  EXPECT_THAT(errors, Each(""));
}

TEST(Link, ALengthPastTheLimitIsRefused) {
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  const net::Socket sender{net::Fd(ends[0])};
  const auto link = net::make_tcp_link(net::Socket(net::Fd(ends[1])));
  sender.send_all(Writer().put(net::FrameHeader{.bytes = 1ULL << 40}).bytes(), Deadline(1));
  EXPECT_THAT(error_of([&] { link->peek(); }), HasSubstr("the limit is"));
}

TEST(Life, AThousandGroupsLeaveNothingBehind) {
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), std::filesystem::directory_iterator());
  };
  const auto make = [](int groups) {
    for (int index = 0; index < groups; ++index) {
      run({2, index % 2 == 0 ? Spread::one_host : Spread::own_hosts},
          [](const Group& group) { group.split(0).barrier(); });
    }
  };
  make(20);
  const auto descriptors = count("/proc/self/fd");
  const auto threads = count("/proc/self/task");
  const std::size_t heap = mallinfo2().uordblks;
  make(1000);
  EXPECT_EQ(count("/proc/self/fd"), descriptors);
  EXPECT_LE(count("/proc/self/task"), threads + 2);  // A joined thread may still be listed.
  EXPECT_LT(mallinfo2().uordblks, heap + 64 * kKiB);
  EXPECT_THAT(read_file("/proc/self/maps", 64 * kMiB), testing::Not(HasSubstr("memfd:covey")));
}

}  // namespace
}  // namespace covey::test
