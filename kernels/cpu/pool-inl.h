// The pooling loop. Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_POOL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_POOL_INL_H
#undef SPARCH_KERNELS_CPU_POOL_INL_H
#else
#define SPARCH_KERNELS_CPU_POOL_INL_H
#endif

#include <algorithm>

#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/store-inl.h"
#include "kernels/pool_task.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// Biases are summed as scalars, which leaves one multiply-add per vector. Adding their sum to the
// vectors every so many rows keeps the two from growing apart and cancelling.
inline constexpr uint32_t kRowsPerBias = 16;

// Some bags of a task, and the columns from `first_vector` on that fit in registers.
struct Tile {
  uint32_t begin_bag;
  uint32_t end_bag;
  size_t first_vector;
  uint32_t prefetch_depth;
};

template <RowFormat kFormat, size_t kVectors, bool kWeighted>
class Accumulator {
 public:
  HWY_INLINE explicit Accumulator(size_t first_vector) : first_vector_(first_vector) {
#pragma GCC unroll 16
    for (Floats& sum : sums_) sum = hn::Zero(F32());
  }

  HWY_INLINE void Add(const std::byte* row, float weight) {
    if constexpr (HasScale(kFormat)) {
      const ScaleBias header = LoadScaleBias(row);
      bias_ += weight * header.bias;
      weight *= header.scale;
    }
    const Floats factor = hn::Set(F32(), weight);
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      const Floats x = Codec<kFormat>::Load(row, first_vector_ + v);
      sums_[v] =
          kWeighted || HasScale(kFormat) ? hn::MulAdd(factor, x, sums_[v]) : hn::Add(x, sums_[v]);
    }
  }

  HWY_INLINE void FoldBias() {
    if constexpr (HasScale(kFormat)) {
#pragma GCC unroll 16
      for (Floats& sum : sums_) sum = hn::Add(sum, hn::Set(F32(), bias_));
      bias_ = 0;
    }
  }

  HWY_INLINE void Store(uint32_t divisor, float* to) {
    if (divisor > 1) {
#pragma GCC unroll 16
      for (Floats& sum : sums_) sum = hn::Div(sum, hn::Set(F32(), static_cast<float>(divisor)));
    }
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) {
      hn::StoreU(Codec<kFormat>::Finish(sums_[v]), F32(), to + v * kLanes);
    }
  }

 private:
  Floats sums_[kVectors];
  float bias_ = 0;
  size_t first_vector_;
};

template <RowFormat kFormat, size_t kVectors, typename Id, bool kWeighted>
void PoolTile(const PoolTask& task, const Tile& tile) {
  // Copies, because the compiler must assume that stores to the output change the task.
  const TableView table = task.table;
  const Bags bags = task.bags;
  const Destination only = task.destinations[0];
  const bool mean = task.mean;
  const auto [begin_bag, end_bag, first_vector, depth] = tile;
  const auto* ids = static_cast<const Id*>(bags.ids);

  const size_t first_column = first_vector * kLanes;
  const size_t columns = std::min(kVectors * kLanes, table.dim - first_column);
  const bool direct = task.num_destinations == 1 && only.repeats == nullptr &&
                      task.output_type == DataType::kFp32 && columns == kVectors * kLanes;
  const size_t direct_offset = (only.column + first_column) * sizeof(float);
  constexpr size_t kTileBytes =
      HeaderBytes(kFormat) + (kVectors * Codec<kFormat>::kVectorBits + 7) / 8;
  const size_t tile_offset = Codec<kFormat>::Offset(first_vector) - HeaderBytes(kFormat);

  size_t i = BagStart(bags, begin_bag);
  for (uint32_t bag = begin_bag; bag < end_bag; ++bag) {
    const size_t end = BagStart(bags, bag + 1);
    const auto length = static_cast<uint32_t>(end - i);
    Accumulator<kFormat, kVectors, kWeighted> sum(first_vector);
    while (i < end) {
      const size_t stop = HasScale(kFormat) ? std::min(end, i + kRowsPerBias) : end;
      for (; i < stop; ++i) {
        if (HWY_LIKELY(i + depth < bags.num_ids)) {
          Prefetch(RowAddress(table, ids[i + depth]) + tile_offset, kTileBytes);
        }
        if (HWY_UNLIKELY(ids[i] < 0)) continue;
        sum.Add(table.rows + static_cast<size_t>(ids[i]) * table.stride,
                kWeighted ? bags.weights[i] : 1.0F);
      }
      sum.FoldBias();
    }
    HWY_ALIGN float staged[kVectors * kLanes];
    sum.Store(mean ? length : 1,
              direct ? reinterpret_cast<float*>(only.base + bag * only.row_stride + direct_offset)
                     : staged);
    if (!direct) StoreBag(task, bag, first_column, {staged, columns});
  }
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
