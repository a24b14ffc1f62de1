#include "base/resources.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "absl/strings/str_split.h"

namespace sparch {
namespace {

namespace fs = std::filesystem;

// Returns the positive numbers that a file starts with. "max" and -1 mean no limit.
std::vector<uint64_t> ReadNumbers(const fs::path& path) {
  std::ifstream file(path);
  std::vector<uint64_t> numbers;
  for (int64_t number = 0; file >> number && number > 0;) numbers.push_back(number);
  return numbers;
}

template <typename T>
void LowerLimit(std::optional<T>& limit, T value) {
  limit = std::min(limit.value_or(value), value);
}

void ReadGroup(const fs::path& group, CgroupLimits& limits) {
  for (const char* name : {"memory.max", "memory.limit_in_bytes"}) {
    for (const uint64_t bytes : ReadNumbers(group / name)) LowerLimit(limits.memory_bytes, bytes);
  }
  std::vector<uint64_t> quota = ReadNumbers(group / "cpu.max");
  for (const char* name : {"cpu.cfs_quota_us", "cpu.cfs_period_us"})
    std::ranges::copy(ReadNumbers(group / name), std::back_inserter(quota));
  if (quota.size() == 2)
    LowerLimit(limits.cores, static_cast<double>(quota[0]) / static_cast<double>(quota[1]));
}

}  // namespace

CgroupLimits CgroupLimits::Read(const std::string& root) {
  CgroupLimits limits;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    // A line has a number, the controllers (none in cgroup v2), and the group's path.
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    // In a container the mount may be the group itself, and the rest of the path absent.
    fs::path group = fs::path(root + "/sys/fs/cgroup") / fields[1];
    ReadGroup(group, limits);
    for (const fs::path& part : fs::path(fields[2]).relative_path())
      ReadGroup(group /= part, limits);
  }
  return limits;
}

int UsableCores() {
  cpu_set_t set;
  const double cores = sched_getaffinity(0, sizeof(set), &set) == 0
                           ? CPU_COUNT(&set)
                           : static_cast<int>(std::thread::hardware_concurrency());
  return std::max(1, static_cast<int>(std::min(cores, CgroupLimits::Read().cores.value_or(cores))));
}

uint64_t UsableMemory() {
  const auto machine = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  return std::min(machine, CgroupLimits::Read().memory_bytes.value_or(machine));
}

uint64_t UsualMemoryBudget(uint64_t memory) {
  return memory - std::min(memory / 2, std::max(memory / 10, uint64_t{64} << 20));
}

uint64_t OpenFileLimit() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

void RaiseOpenFileLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace sparch
