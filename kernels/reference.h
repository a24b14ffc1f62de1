// The slow, plain float64 pooling that every kernel is tested against. It shares no arithmetic
// with them.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/pool_task.h"

namespace sparch::reference {

// An exact result, and how far from it fp32 arithmetic may land in any order of summation.
struct Value {
  double exact = 0;
  double error = 0;
};

// One Value per column of the table.
std::vector<Value> PoolBag(const TableView& table, const Bags& bags, uint32_t bag, bool mean);

// Element `index` of a tensor of any type.
double ReadElement(const std::byte* data, DataType type, size_t index);

// Whether `actual` is what some fp32 result within `expected` rounds to in `type`.
bool Matches(double actual, Value expected, DataType type);

}  // namespace sparch::reference
