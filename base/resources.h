// What the machine, and the container, let this process use.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace sparch {

// The tightest limits of this process's control group and of those above it, in version 1 or 2.
struct CgroupLimits {
  // `root` stands for "/".
  static CgroupLimits Read(const std::string& root = "");

  std::optional<double> cores;
  std::optional<uint64_t> memory_bytes;
};

// The cores that this process may run on, or its CPU quota if that is less. A quota is rounded
// down, because threads that pass it are stopped for the rest of its period. At least 1.
int UsableCores();

// The machine's memory, or the control group's limit if that is less.
uint64_t UsableMemory();

// What that leaves for models, once a server has a tenth for itself.
uint64_t UsualMemoryBudget();

}  // namespace sparch
