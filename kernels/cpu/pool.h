// The CPU's pooling kernel. It picks the best instruction set at run time.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/pool_task.h"

namespace sparch::cpu {

// One of `count` disjoint parts of a list of tasks, each with a like share of every task's bags.
struct Share {
  uint32_t index = 0;
  uint32_t count = 1;
};

// Runs `share` of `tasks` on the calling thread, and allocates nothing. Different shares may run
// at once. A bag's result does not depend on the sharing or on the other bags.
void Pool(std::span<const PoolTask> tasks, Share share = {});

}  // namespace sparch::cpu
