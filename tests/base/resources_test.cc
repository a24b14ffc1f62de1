#include "base/resources.h"

#include <gtest/gtest.h>

#include <map>

#include "tests/support/temp_dir.h"

namespace sparch::test {
namespace {

CgroupLimits Read(const std::string& groups, const std::map<std::string, std::string>& files) {
  const TempDir root;
  const auto write = [&](const std::string& name, const std::string& text) {
    const std::filesystem::path path = root.path() + name;
    std::filesystem::create_directories(path.parent_path());
    Overwrite(path, text);
  };
  write("/proc/self/cgroup", groups);
  for (const auto& [name, text] : files) write("/sys/fs/cgroup/" + name, text + "\n");
  return CgroupLimits::Read(root.path());
}

TEST(Cgroup, Version2TakesTheTightestOfTheGroupAndItsParents) {
  const CgroupLimits limits = Read("0::/pod/app\n", {{"pod/cpu.max", "250000 100000"},
                                                     {"pod/memory.max", "9000"},
                                                     {"pod/app/cpu.max", "max 100000"},
                                                     {"pod/app/memory.max", "4096"},
                                                     {"other/memory.max", "1"}});
  EXPECT_EQ(limits.cores, 2.5);
  EXPECT_EQ(limits.memory_bytes, 4096U);
}

TEST(Cgroup, Version1InAContainerIsAtTheMount) {
  const CgroupLimits limits = Read("4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n",
                                   {{"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                                    {"cpu,cpuacct/cpu.cfs_period_us", "100000"},
                                    {"memory/memory.limit_in_bytes", "8192"}});
  EXPECT_EQ(limits.cores, 0.5);
  EXPECT_EQ(limits.memory_bytes, 8192U);
}

TEST(Cgroup, NoLimitIsNone) {
  const CgroupLimits limits = Read(
      "1:cpu:/\n0::/\n",
      {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}, {"memory.max", "max"}});
  EXPECT_FALSE(limits.cores || limits.memory_bytes);
}

}  // namespace
}  // namespace sparch::test
