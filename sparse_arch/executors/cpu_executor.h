#pragma once

#include <memory>

#include "sparse_arch/executors/executor.h"

namespace sparch {

// Keeps tables in RAM and pools on the calling thread, so `done` runs before Pool returns. With
// more than one core, large batches also use those that no other caller is using, and loads use
// all.
std::shared_ptr<Executor> MakeCpuExecutor(int cores = 1);

}  // namespace sparch
