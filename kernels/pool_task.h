// The unit of work that every backend's kernel takes: pool one feature's bags from one table, and
// store each result at every place where it belongs.
//
// These are plain structs over flat memory, so that they can be copied to a device. Kernels
// trust them: the engine has checked every id, offset and destination.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/row_format.h"
#include "sparch/data_type.h"

namespace sparch {

// Kernels load whole vectors, so this many bytes after a table's last row must be readable.
inline constexpr size_t kTableSlack = 64;

// An id that adds nothing to its bag, but counts in the bag's length.
inline constexpr int64_t kSkippedId = -1;

struct TableView {
  const std::byte* rows = nullptr;
  size_t stride = 0;  // bytes from one row to the next; a multiple of the element's size
  uint32_t dim = 0;
  RowFormat format = RowFormat::kFp32;
  bool gathered = false;  // The request fetched these rows into host memory.
  size_t num_rows = 0;    // This may be 0, for unknown, unless `gathered` is set.
};

// Columns [column, column + dim) of a row-major output. A kernel writes no other column.
struct Destination {
  std::byte* base = nullptr;
  size_t row_stride = 0;  // bytes
  uint32_t column = 0;
};

struct Bags {
  const void* ids = nullptr;  // row numbers or kSkippedId
  // Bag b is ids [offsets[b], offsets[b + 1]), from offsets[0] == 0. Null: bag b is id b alone.
  const uint32_t* offsets = nullptr;
  const float* weights = nullptr;  // one per id, or null
  uint32_t num_bags = 0;
  uint32_t num_ids = 0;
  DataType id_type = DataType::kInt64;
};

// The position of the first id of `bag`, which may be one past the last bag.
constexpr uint32_t BagStart(const Bags& bags, uint32_t bag) {
  return bags.offsets != nullptr ? bags.offsets[bag] : bag;
}

constexpr uint32_t BagLength(const Bags& bags, uint32_t bag) {
  return BagStart(bags, bag + 1) - BagStart(bags, bag);
}

constexpr int64_t IdAt(const Bags& bags, size_t position) {
  return bags.id_type == DataType::kInt64 ? static_cast<const int64_t*>(bags.ids)[position]
                                          : static_cast<const int32_t*>(bags.ids)[position];
}

struct PoolTask {
  TableView table;
  Bags bags;
  const Destination* destinations = nullptr;
  uint32_t num_destinations = 0;
  // Bag b goes to row b of a destination, except that in the last `num_repeated` it goes to rows
  // [repeats[b], repeats[b + 1]): that is how a request-only result reaches each candidate.
  uint32_t num_repeated = 0;
  const uint32_t* repeats = nullptr;
  DataType output_type = DataType::kFp32;
  bool mean = false;  // divide by the bag's length; an empty bag gives zeros either way
};

}  // namespace sparch
