#pragma once

#include <functional>

#include "tests/support/cuda_simulator/control.h"
#include "tests/support/cuda_simulator/memory.h"

namespace sparch::simulator {

inline constexpr unsigned kMaxBlockThreads = 1024;

// Runs a launch: one block at a time, a fiber per thread. A thread runs until it must wait for
// others, so it gets as far ahead of them as the kernel allows. Returns the first fault. Only one
// may run at a time.
cudaError_t RunGrid(const cudaLaunchConfig_t& config, const std::function<void()>& thread,
                    const Machine& machine, AddressSpace& memory, int device);

}  // namespace sparch::simulator
