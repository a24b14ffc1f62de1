// Splits tasks into tiles, each of which is the work of one thread block.
//
// A lane sums one piece of a row, which is up to 16 columns. A group of adjacent lanes covers a
// row, or as much of it as a tile is wide. Normally each group pools one bag. A long bag gets whole
// blocks, whose groups take its ids in turn. The choice depends only on the bag's own length, so
// its result does not depend on what else is in the launch.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/pool_task.h"

namespace sparch::cuda {

inline constexpr uint32_t kBlockThreads = 256;
inline constexpr uint32_t kWarpThreads = 32;
inline constexpr uint32_t kMaxPieceColumns = 16;
inline constexpr uint32_t kMaxShortBag = 64;

// Returns the number of columns in 16 bytes. For INT4 and INT2 that would need too many registers,
// so two and four lanes share the same 16 bytes.
constexpr uint32_t PieceColumns(RowFormat format) {
  return ElementBits(format) >= 8 ? 128 / static_cast<uint32_t>(ElementBits(format))
                                  : kMaxPieceColumns;
}

struct alignas(16) Tile {
  uint32_t task;
  uint32_t first_bag;
  uint32_t first_piece;
  uint16_t num_bags;
  uint8_t lanes_log2;  // A group has 2^lanes_log2 lanes.
  bool split;          // All groups share one long bag.
};

// Calls emit(Tile) for each tile of task number `index`, whose offsets must be in host memory.
template <typename Emit>
void ForEachTile(const PoolTask& task, uint32_t index, const Emit& emit) {
  const uint32_t piece_columns = PieceColumns(task.table.format);
  const uint32_t pieces = (task.table.dim + piece_columns - 1) / piece_columns;
  const auto log2_of_lanes = [pieces](uint32_t limit) {
    uint8_t log2 = 0;
    while ((1U << log2) < std::min(pieces, limit)) ++log2;
    return log2;
  };
  // A tile has at most a column per thread. For a long bag, narrower tiles mean more groups.
  const uint8_t short_lanes = log2_of_lanes(std::min(kWarpThreads, kBlockThreads / piece_columns));
  const uint8_t long_lanes = log2_of_lanes(8);
  const auto is_long = [&task](uint32_t bag) { return BagLength(task.bags, bag) > kMaxShortBag; };

  for (uint32_t bag = 0; bag < task.bags.num_bags;) {
    const bool split = is_long(bag);
    const uint32_t limit =
        split ? 1 : std::min(kBlockThreads >> short_lanes, task.bags.num_bags - bag);
    uint16_t count = 1;
    while (count < limit && !is_long(bag + count)) ++count;
    const uint8_t lanes_log2 = split ? long_lanes : short_lanes;
    for (uint32_t piece = 0; piece < pieces; piece += 1U << lanes_log2) {
      emit(Tile{index, bag, piece, count, lanes_log2, split});
    }
    bag += count;
  }
}

}  // namespace sparch::cuda
