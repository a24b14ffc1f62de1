// A block pools its tile into shared memory, with code specialised for the row format. Then each
// thread stores one column at every destination. No two blocks write the same byte.
#include "kernels/cuda/pool.h"

#include "kernels/cuda/access.cuh"
#include "kernels/cuda/piece_sum.cuh"

namespace sparch::cuda {
namespace {

constexpr uint32_t kBlockWarps = kBlockThreads / kWarpThreads;

// This holds one piece per thread. The odd width keeps a warp's writes in different banks.
using Staged = float[kBlockThreads][kMaxPieceColumns + 1];

template <RowFormat kFormat>
__device__ __forceinline__ void SumPiece(const PoolTask& task, const Tile& tile, IdRange ids,
                                         Staged& staged) {
  const uint32_t lanes = 1U << tile.lanes_log2;
  const uint32_t piece = tile.first_piece + (threadIdx.x & (lanes - 1));
  if (piece * PieceColumns(kFormat) >= task.table.dim) ids.end = 0;
  PieceSum<kFormat> sum(task, piece, ids);
  // Within a warp, the groups that share a long bag are reduced in a fixed order.
#pragma unroll 1
  for (uint32_t distance = lanes; tile.split && distance < kWarpThreads; distance *= 2) {
#pragma unroll
    for (float& value : sum.sums)
      value += __shfl_xor_sync(0xFFFFFFFF, value, static_cast<int>(distance));
  }
#pragma unroll
  for (uint32_t c = 0; c < PieceColumns(kFormat); ++c) staged[threadIdx.x][c] = sum.sums[c];
}

__device__ __forceinline__ void SumPieces(const PoolTask& task, const Tile& tile, Staged& staged) {
  const uint32_t group = threadIdx.x >> tile.lanes_log2;
  IdRange ids = {0, 0, 1};
  if (tile.split || group < tile.num_bags) {
    const uint32_t bag = tile.first_bag + (tile.split ? 0 : group);
    ids = {LoadBagStart(task.bags, bag), LoadBagStart(task.bags, bag + 1), 1};
    if (tile.split) ids = {ids.begin + group, ids.end, kBlockThreads >> tile.lanes_log2};
  }
  switch (task.table.format) {
    case RowFormat::kFp32:
      return SumPiece<RowFormat::kFp32>(task, tile, ids, staged);
    case RowFormat::kFp16:
      return SumPiece<RowFormat::kFp16>(task, tile, ids, staged);
    case RowFormat::kBf16:
      return SumPiece<RowFormat::kBf16>(task, tile, ids, staged);
    case RowFormat::kFp8:
      return SumPiece<RowFormat::kFp8>(task, tile, ids, staged);
    case RowFormat::kInt8:
      return SumPiece<RowFormat::kInt8>(task, tile, ids, staged);
    case RowFormat::kInt4:
      return SumPiece<RowFormat::kInt4>(task, tile, ids, staged);
    case RowFormat::kInt2:
      return SumPiece<RowFormat::kInt2>(task, tile, ids, staged);
  }
}

// One thread's column of a staged tile. If the tile is narrower than the block, several threads
// share a column and take its rows in turn.
class Column {
 public:
  __device__ __forceinline__ Column(const PoolTask& task, const Tile& tile, const Staged& staged)
      : task_(task), tile_(tile), staged_(staged) {
    const uint32_t piece_columns = PieceColumns(task.table.format);
    const uint32_t width = piece_columns << tile.lanes_log2;
    const uint32_t in_tile = threadIdx.x % width;
    lane_ = in_tile / piece_columns;
    in_piece_ = in_tile % piece_columns;
    column_ = tile.first_piece * piece_columns + in_tile;
    first_row_ = threadIdx.x / width;
    row_step_ = kBlockThreads / width;
  }

  __device__ __forceinline__ void Store() const {
    if (column_ >= task_.table.dim) return;
    const uint32_t num_plain = task_.num_destinations - task_.num_repeated;
    for (uint32_t d = 0; d < num_plain; ++d) {
      const Destination to = LoadStruct(task_.destinations + d);
      for (uint32_t b = first_row_; b < tile_.num_bags; b += row_step_)
        StoreAt(to, tile_.first_bag + b, Result(b));
    }
    for (uint32_t b = 0; task_.num_repeated > 0 && b < tile_.num_bags; ++b) {
      const uint32_t begin = __ldg(task_.repeats + tile_.first_bag + b) + first_row_;
      const uint32_t end = __ldg(task_.repeats + tile_.first_bag + b + 1);
      if (begin >= end) continue;
      const float value = Result(b);
      for (uint32_t d = num_plain; d < task_.num_destinations; ++d) {
        const Destination to = LoadStruct(task_.destinations + d);
        for (uint32_t row = begin; row < end; row += row_step_) StoreAt(to, row, value);
      }
    }
  }

 private:
  __device__ __forceinline__ void StoreAt(const Destination& to, uint32_t row, float value) const {
    const DataType type = task_.output_type;
    StoreElement(to.base + row * to.row_stride + size_t{to.column + column_} * SizeOf(type), type,
                 value);
  }

  // Returns this column of the tile's bag `b`.
  __device__ __forceinline__ float Result(uint32_t b) const {
    float sum = staged_[(b << tile_.lanes_log2) + lane_][in_piece_];
    if (tile_.split) {
#pragma unroll
      for (uint32_t warp = 1; warp < kBlockWarps; ++warp)
        sum += staged_[warp * kWarpThreads + lane_][in_piece_];
    }
    if (!task_.mean) return sum;
    const uint32_t bag = tile_.first_bag + b;
    const uint32_t length = LoadBagStart(task_.bags, bag + 1) - LoadBagStart(task_.bags, bag);
    return length > 1 ? sum / static_cast<float>(length) : sum;
  }

  const PoolTask& task_;
  const Tile& tile_;
  const Staged& staged_;
  uint32_t lane_;
  uint32_t in_piece_;
  uint32_t column_;
  uint32_t first_row_;
  uint32_t row_step_;
};

// With three blocks per multiprocessor, each thread may use 80 registers.
__global__ void __launch_bounds__(kBlockThreads, 3)
    PoolKernel(const PoolTask* tasks, const Tile* tiles) {
  __shared__ Staged staged;
  const Tile tile = LoadStruct(tiles + blockIdx.x);
  const PoolTask task = LoadStruct(tasks + tile.task);
  SumPieces(task, tile, staged);
  __syncthreads();
  Column(task, tile, staged).Store();
}

}  // namespace

cudaError_t LaunchPool(const Launch& launch, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(launch.num_tiles);
  config.blockDim = dim3(kBlockThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, PoolKernel, launch.tasks, launch.tiles);
}

cudaError_t LoadPoolKernel() {
  cudaFuncAttributes attributes = {};
  return cudaFuncGetAttributes(&attributes, PoolKernel);
}

}  // namespace sparch::cuda
