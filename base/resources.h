// Finds the CPU, memory and open files that the machine and the container let this process use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sparch {

// Holds the lowest limits of this process's cgroup and its ancestors, in cgroup v1 or v2.
struct CgroupLimits {
  // Tests pass a `root` folder to read in place of "/".
  static CgroupLimits Read(const std::string& root = "");

  std::optional<double> cores;
  std::optional<uint64_t> memory_bytes;
};

// Returns the cores that this process may run on, or its CPU quota if that is less, but at least 1.
// A quota is rounded down, because threads that exceed it are stopped for the rest of its period.
int UsableCores();

// Returns the machine's memory, or the cgroup's limit if that is less.
uint64_t UsableMemory();

// Returns the default --memory-budget: the usable memory, less a tenth for the server itself.
uint64_t UsualMemoryBudget(uint64_t memory = UsableMemory());

// Returns how many files and sockets this process may have open.
uint64_t OpenFileLimit();

// Raises that limit as far as the process may. It is often 1,024 only for the sake of programs
// that use select().
void RaiseOpenFileLimit();

}  // namespace sparch
