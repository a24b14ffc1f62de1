// The pooling loop. Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_POOL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_POOL_INL_H
#undef SPARCH_KERNELS_CPU_POOL_INL_H
#else
#define SPARCH_KERNELS_CPU_POOL_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>

#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"
#include "kernels/cpu/row_list.h"
#include "kernels/cpu/store-inl.h"
#include "kernels/pool_task.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// Biases are summed as scalars, which leaves one multiply-add per vector. Adding their sum to the
// vectors every so many rows keeps the two from growing apart and cancelling.
inline constexpr uint32_t kRowsPerBias = 16;
// A row moves from the second-level cache to the first this many rows before it is read.
inline constexpr size_t kNearDepth = 16;
// A row wider than the registers takes several passes. They cover about this many ids each, so
// that the pieces of a row are read close together.
inline constexpr uint32_t kIdsPerPass = 32;

// With these weights, the weighted loop gives the same bits as the unweighted one.
inline constexpr auto kOnes = [] {
  std::array<float, RowList::kMaxTaken> ones{};
  ones.fill(1);
  return ones;
}();

// The loop for a direct task reads ids, and the other two a RowList. All three give the same bits.
enum class Loop : uint8_t { kDirect, kUnweighted, kWeighted };

// Some consecutive bags of a task. `rows` and `weights` start at the first one's first id.
struct Run {
  const PoolTask* task;
  uint32_t begin_bag;
  uint32_t end_bag;
  Rows rows;
  const float* weights;
};

// Sums a tile of a run's rows: the columns that fit in kVectors registers.
template <RowFormat kFormat, size_t kVectors, Loop kLoop>
class Accumulator {
 public:
  // The run is copied, because the compiler must assume that stores to the output change it.
  HWY_INLINE Accumulator(const Run& run, size_t first_vector)
      : rows_(run.rows),
        weights_(run.weights),
        ids_(kLoop == Loop::kDirect ? static_cast<const int64_t*>(run.task->bags.ids) +
                                          BagStart(run.task->bags, run.begin_bag)
                                    : nullptr),
        table_(run.task->table),
        skipped_(RowAddress(table_, kSkippedId)),
        row_bytes_(static_cast<uint32_t>(RowBytes(kFormat, run.task->table.dim))),
        first_vector_(first_vector) {}

  HWY_INLINE void Clear() {
#pragma GCC unroll 16
    for (Floats& sum : sums_) sum = hn::Zero(F32());
  }

  // Adds the rows from `begin` to `end`.
  HWY_INLINE void Add(size_t begin, size_t end) {
    for (size_t i = begin; i < end;) {
      const size_t stop = HasScale(kFormat) ? std::min(end, i + kRowsPerBias) : end;
      do {
        AddRow(i);
      } while (++i < stop);
      FoldBias();
    }
  }

  HWY_INLINE void AddOne(size_t i) {
    AddRow(i);
    FoldBias();
  }

  // These two carry unfinished sums from one part of a long bag to the next.
  HWY_INLINE void Save(float* to) const {
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) hn::Store(sums_[v], F32(), to + v * kLanes);
  }
  HWY_INLINE void Restore(const float* from) {
#pragma GCC unroll 16
    for (size_t v = 0; v < kVectors; ++v) sums_[v] = hn::Load(F32(), from + v * kLanes);
  }

  HWY_INLINE void Finish(uint32_t divisor, float* to) {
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
  HWY_INLINE void PrefetchAfter(size_t i) const {
    constexpr size_t kTileBytes = RowBytes(kFormat, kVectors * kLanes);
    const size_t tile = Codec<kFormat>::Offset(first_vector_) - HeaderBytes(kFormat);
    const size_t far = i + rows_.depth;
    const uint32_t size = rows_.sizes[far];
    if (size == 0) return;
    // Each pass asks for its own tile of a row like its own. The first asks for any other in full.
    if (HWY_LIKELY(size == row_bytes_)) {
      Prefetch<Fetch::kFar, kTileBytes>(rows_.addresses[far] + tile);
    } else if (first_vector_ == 0) {
      Prefetch<Fetch::kFar>(rows_.addresses[far], size);
    }
    // The processor runs far enough ahead by itself when rows take so few instructions.
    if constexpr (kVectors > 2)
      Prefetch<Fetch::kNear, kTileBytes>(rows_.addresses[i + kNearDepth] + tile);
  }

  HWY_INLINE void AddRow(size_t i) {
    constexpr bool kWeighted = kLoop == Loop::kWeighted;
    if constexpr (kLoop != Loop::kDirect) PrefetchAfter(i);
    const uintptr_t address =
        kLoop == Loop::kDirect ? RowAddress(table_, ids_[i]) : rows_.addresses[i];
    if (HWY_UNLIKELY(address == skipped_)) return;
    const std::byte* row = BytesAt(address);
    float weight = kWeighted ? weights_[i] : 1.0F;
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

  Floats sums_[kVectors];
  float bias_ = 0;
  const Rows rows_;
  const float* const weights_;
  const int64_t* const ids_;
  const TableView table_;
  const uintptr_t skipped_;  // the address that a skipped id gets
  const uint32_t row_bytes_;
  const size_t first_vector_;
};

// Pools the tile of `run` that starts at `first_vector`, and stores it.
template <RowFormat kFormat, size_t kVectors, Loop kLoop>
HWY_NOINLINE void PoolTile(const Run& run, size_t first_vector) {
  const PoolTask& task = *run.task;
  const size_t first_column = first_vector * kLanes;
  const size_t columns = std::min(kVectors * kLanes, task.table.dim - first_column);
  const Destination& only = task.destinations[0];
  const bool direct = task.num_destinations == 1 && task.num_repeated == 0 &&
                      task.output_type == DataType::kFp32 && columns == kVectors * kLanes;
  HWY_ALIGN float staged[kVectors * kLanes];
  auto* out = reinterpret_cast<std::byte*>(staged);
  if (direct)
    out =
        only.base + run.begin_bag * only.row_stride + (only.column + first_column) * sizeof(float);
  const size_t out_step = direct ? only.row_stride : 0;

  Accumulator<kFormat, kVectors, kLoop> sum(run, first_vector);
  const auto store = [&](uint32_t bag, uint32_t divisor) HWY_ATTR __attribute__((always_inline)) {
    if (direct) {
      const uintptr_t later = reinterpret_cast<uintptr_t>(out) + kOutputDepth * out_step;
#pragma GCC unroll 16
      for (size_t at = 0; at < kVectors * kLanes * sizeof(float); at += kCacheLine)
        PrefetchLine<Fetch::kForWriting>(later + at);
    }
    sum.Finish(divisor, reinterpret_cast<float*>(out));
    out += out_step;
    if (!direct) StoreBag(task, bag, first_column, {staged, columns});
  };

  const uint32_t* const offsets = task.bags.offsets;
  const uint32_t end_bag = run.end_bag;
  size_t i = 0;
  if (offsets == nullptr) {
    for (uint32_t bag = run.begin_bag; bag < end_bag; ++bag) {
      sum.Clear();
      sum.AddOne(i++);
      store(bag, 1);
    }
    return;
  }
  const bool mean = task.mean;
  for (uint32_t bag = run.begin_bag; bag < end_bag; ++bag) {
    const uint32_t length = offsets[bag + 1] - offsets[bag];
    sum.Clear();
    sum.Add(i, i + length);
    i += length;
    store(bag, mean ? length : 1);
  }
}

// Calls `tile.operator()<kVectors>(first_vector)` for tiles that cover the vectors up to `end`.
template <size_t kVectors = kMaxVectors, typename Tile>
HWY_INLINE void ForEachTile(size_t first_vector, size_t end, const Tile& tile) {
  for (; first_vector + kVectors <= end; first_vector += kVectors)
    tile.template operator()<kVectors>(first_vector);
  if constexpr (kVectors > 1) ForEachTile<kVectors / 2>(first_vector, end, tile);
}

constexpr size_t CountVectors(size_t columns) { return (columns + kLanes - 1) / kLanes; }

constexpr bool IsOneTile(size_t vectors) {
  return vectors <= kMaxVectors && std::has_single_bit(vectors);
}

template <RowFormat kFormat, Loop kLoop>
void PoolRun(const Run& run) {
  const Bags& bags = run.task->bags;
  const size_t vectors = CountVectors(run.task->table.dim);
  for (Run pass = run; pass.begin_bag < run.end_bag; pass.begin_bag = pass.end_bag) {
    pass.end_bag = IsOneTile(vectors) ? run.end_bag : pass.begin_bag + 1;
    const uint32_t first_id = BagStart(bags, pass.begin_bag);
    while (pass.end_bag < run.end_bag && BagStart(bags, pass.end_bag) - first_id < kIdsPerPass) {
      ++pass.end_bag;
    }
    ForEachTile(0, vectors, [&]<size_t kVectors>(size_t first_vector) {
      PoolTile<kFormat, kVectors, kLoop>(pass, first_vector);
    });
    if constexpr (kLoop == Loop::kDirect) continue;
    const uint32_t ids = BagStart(bags, pass.end_bag) - first_id;
    pass.rows = pass.rows.From(ids);
    pass.weights += ids;
  }
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
