// Vectorised checks of a request's ids.
#pragma once

#include <cstdint>

#include "kernels/pool_task.h"

namespace sparch::cpu {

// True if every id of `bags` is in [0, rows). `rows` is positive.
bool AllInRange(const Bags& bags, int64_t rows);

bool Contains(const Bags& bags, int64_t id);

}  // namespace sparch::cpu
