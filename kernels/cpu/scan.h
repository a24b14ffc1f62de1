// Vectorised passes over a request's ids.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/pool_task.h"

namespace sparch::cpu {

// True if every id of `bags` is in [0, rows). `rows` is positive.
bool AllInRange(const Bags& bags, int64_t rows);

bool Contains(const Bags& bags, int64_t id);

// Fills `addresses` with those of the task's rows from id `first` on, and as many `sizes` with
// `size`.
void ListRows(const PoolTask& task, size_t first, uint32_t size, std::span<uintptr_t> addresses,
              uint32_t* sizes);

}  // namespace sparch::cpu
