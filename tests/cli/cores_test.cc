#include "lockstep/tools/cli/cores.h"

#include <gtest/gtest.h>

#include <fstream>
#include <string>

namespace lockstep::internal::cli {
namespace {

class CgroupQuotaTest : public testing::Test {
 protected:
  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }

  std::filesystem::path root_ = std::filesystem::path(testing::TempDir()) /
                                testing::UnitTest::GetInstance()->current_test_info()->name();
};

TEST_F(CgroupQuotaTest, IsAbsentWithoutALimit) {
  EXPECT_EQ(cgroup_cpu_quota(root_), std::nullopt);
  write("proc/self/cgroup", "1:cpu:/\n0::/job");
  write("sys/fs/cgroup/job/cpu.max", "max 100000");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  EXPECT_EQ(cgroup_cpu_quota(root_), std::nullopt);
}

TEST_F(CgroupQuotaTest, IsTheTightestAmongAncestors) {
  write("proc/self/cgroup", "0::/pod/job:1/step");
  write("sys/fs/cgroup/pod/cpu.max", "800000 100000");
  write("sys/fs/cgroup/pod/job:1/cpu.max", "250000 100000");
  write("sys/fs/cgroup/pod/job:1/step/cpu.max", "400000 100000");
  write("sys/fs/cgroup/other/cpu.max", "100000 100000");
  EXPECT_EQ(cgroup_cpu_quota(root_), 2.5);
}

TEST_F(CgroupQuotaTest, IsFoundInAVersion1ContainerThatSeesTheHostsPath) {
  write("proc/self/cgroup", "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000");
  EXPECT_EQ(cgroup_cpu_quota(root_), 3);
}

}  // namespace
}  // namespace lockstep::internal::cli
