// The GPU's pooling kernel. One launch covers all tables, formats, dims and destinations.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/cuda/tiles.h"
#include "kernels/pool_task.h"

namespace sparch::cuda {

// The tasks, the tiles and everything that they point to are in device memory. Tables are laid out
// as in device_rows.h, and need no kTableSlack.
struct Launch {
  const PoolTask* tasks = nullptr;
  const Tile* tiles = nullptr;
  uint32_t num_tiles = 0;  // at least one
};

cudaError_t LaunchPool(const Launch& launch, cudaStream_t stream);

// Loads the kernel on the current device. Fails if this build has no code that it can run.
cudaError_t LoadPoolKernel();

}  // namespace sparch::cuda
