// The CPU's pooling kernel. It picks the best instruction set at run time.
#pragma once

#include <span>

#include "kernels/cpu/share.h"
#include "kernels/pool_task.h"

namespace sparch::cpu {

// Runs `share` of `tasks` on the calling thread, and allocates nothing. Different shares may run
// at once. A bag's result does not depend on the sharing or on the other bags.
void Pool(std::span<const PoolTask> tasks, Share share = {});

}  // namespace sparch::cpu
