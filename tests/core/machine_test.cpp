#include <gmock/gmock.h>

#include <fstream>
#include <map>

#include "base/control_groups.h"
#include "base/files.h"
#include "covey/error.h"
#include "gpu/choice.h"

namespace covey::test {
namespace {

using Texts = std::map<std::string, std::string>;
using testing::ElementsAre;

class ControlGroups : public testing::Test {
 protected:
  void write(const std::string& own, const Texts& files) const {
    put("proc/self/cgroup", own);
    for (const auto& [path, text] : files) put("sys/fs/cgroup/" + path, text);
  }

  [[nodiscard]] std::vector<double> memory() const {
    std::vector<double> bytes;
    for (const auto& limit : control_groups::memory_limits(root_.path())) bytes.push_back(limit.bytes);
    return bytes;
  }

  [[nodiscard]] int cores(int count) const { return control_groups::cores_within_quota(count, root_.path()); }

 private:
  void put(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_.path() / path).parent_path());
    std::ofstream(root_.path() / path) << text << "\n";
  }

  TemporaryFolder root_;
};

TEST_F(ControlGroups, NoneIsNoLimit) {
  EXPECT_THAT(memory(), ElementsAre());
  EXPECT_EQ(cores(64), 64);
}

TEST_F(ControlGroups, SlurmLimitsAGroupAboveTheTask) {
  write("0::/job_7/step_0/task_1", {{"job_7/memory.max", "4096"},
                                    {"job_7/cpu.max", "250000 100000"},
                                    {"job_7/step_0/memory.max", "4096"},
                                    {"job_7/step_0/memory.high", "2048"},
                                    {"job_7/step_0/task_1/memory.max", "max"},
                                    {"job_7/step_0/task_1/cpu.max", "max 100000"}});
  EXPECT_THAT(memory(), ElementsAre(4096, 2048));
  EXPECT_EQ(cores(64), 3);
  EXPECT_EQ(cores(2), 2);
}

TEST_F(ControlGroups, AContainerOfVersionOneSeesItsGroupAtTheTop) {
  write("5:cpuset:/docker/a\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n0::/",
        {{"memory/memory.limit_in_bytes", "1024"},
         {"cpu/cpu.cfs_quota_us", "20000"},
         {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_THAT(memory(), ElementsAre(1024));
  EXPECT_EQ(cores(64), 1);
}

TEST_F(ControlGroups, VersionOneWithNoLimitAtTheTopAndColonsInAPath) {
  write("4:memory:/pod.slice:cri:a\n3:cpu:/", {{"memory/memory.limit_in_bytes", "9223372036854771712"},
                                               {"memory/pod.slice:cri:a/memory.limit_in_bytes", "512"},
                                               {"cpu/cpu.cfs_quota_us", "-1"},
                                               {"cpu/cpu.cfs_period_us", "100000"}});
  EXPECT_THAT(memory(), ElementsAre(512));
  EXPECT_EQ(cores(64), 64);
}

TEST(GpuChoice, FollowsTheLocalRankOfTheInnermostLauncher) {
  const auto among = [](int visible, const Texts& variables) {
    return gpu::choose_gpu(visible, [&](const std::string& name) {
      return variables.contains(name) ? std::optional(variables.at(name)) : std::nullopt;
    });
  };
  EXPECT_EQ(among(4, {}), 0);
  EXPECT_EQ(among(4, {{"SLURM_LOCALID", "3"}}), 3);
  EXPECT_EQ(among(4, {{"SLURM_LOCALID", "0"}, {"OMPI_COMM_WORLD_LOCAL_RANK", "1"}}), 1);
  EXPECT_EQ(among(4, {{"SLURM_LOCALID", "0"}, {"LOCAL_RANK", "2"}}), 2);
  EXPECT_EQ(among(1, {{"LOCAL_RANK", "2"}}), 0);
  EXPECT_THROW(among(4, {{"LOCAL_RANK", "-1"}}), Error);
}

}  // namespace
}  // namespace covey::test
