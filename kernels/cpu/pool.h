// The CPU's pooling kernel. It picks the best instruction set at run time.
#pragma once

#include <functional>
#include <span>

#include "kernels/cpu/share.h"
#include "kernels/pool_task.h"

namespace sparch::cpu {

// Runs `share` of `tasks` on the calling thread, and allocates nothing. Different shares may run
// at once. A bag's result does not depend on the sharing or on the other bags.
//
// It calls `keep_going` every few milliseconds, also inside a bag. If that returns false, so does
// this, and the outputs are incomplete.
bool Pool(std::span<const PoolTask> tasks, Share share = {},
          const std::function<bool()>& keep_going = nullptr);

}  // namespace sparch::cpu
