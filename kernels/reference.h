// The slow, plain float64 pooling that every kernel is tested against. It shares no arithmetic
// with them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/pool_task.h"

namespace sparch::reference {

// An exact result, and a bound on the error of fp32 arithmetic in any order of summation.
struct Value {
  double exact = 0;
  double error = 0;
};

// Returns one Value per column of the table.
std::vector<Value> PoolBag(const TableView& table, const Bags& bags, uint32_t bag, bool mean);

// Returns element `index` of a tensor of any type.
double ReadElement(const std::byte* data, DataType type, size_t index);

// Returns true if some fp32 result within the bounds of `expected` rounds to `actual` in `type`.
bool Matches(double actual, Value expected, DataType type);

}  // namespace sparch::reference
