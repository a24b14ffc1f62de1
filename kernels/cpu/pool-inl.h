// The pooling loop. Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_POOL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_POOL_INL_H
#undef SPARCH_KERNELS_CPU_POOL_INL_H
#else
#define SPARCH_KERNELS_CPU_POOL_INL_H
#endif

#include <algorithm>
#include <type_traits>

#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"
#include "kernels/cpu/run.h"
#include "kernels/cpu/store-inl.h"
#include "kernels/pool_task.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// Biases are summed as scalars, which leaves one multiply-add per vector. Adding their sum to the
// vectors every so many rows keeps the two from growing apart and cancelling.
inline constexpr uint32_t kRowsPerBias = 16;

// In place of an id type, this selects the generic loop. It looks at the task for the ids' type and
// for whether there are weights, and gives the same bits as the loops that are compiled for those.
struct AnyId;

template <typename Id>
HWY_INLINE auto ReadId(const Bags& bags, size_t position) {
  if constexpr (std::is_same_v<Id, AnyId>) {
    return IdAt(bags, position);
  } else {
    return static_cast<const Id*>(bags.ids)[position];
  }
}

template <typename Id, bool kWeighted>
HWY_INLINE float ReadWeight(const Bags& bags, size_t position) {
  const bool weighted = std::is_same_v<Id, AnyId> ? bags.weights != nullptr : kWeighted;
  return weighted ? bags.weights[position] : 1.0F;
}

template <RowFormat kFormat, size_t kVectors, bool kWeighted>
class Accumulator {
 public:
  HWY_INLINE explicit Accumulator(size_t first_vector = 0) : first_vector_(first_vector) {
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

// Pools the columns of `run` that fit in kVectors registers, from `first_vector` on.
template <RowFormat kFormat, size_t kVectors, typename Id, bool kWeighted>
void PoolTile(const Run& run, size_t first_vector) {
  // These are copied because the compiler must assume that stores to the output change the task.
  const PoolTask& task = *run.task;
  const size_t stride = task.table.stride;
  const std::byte* const rows = task.table.rows;
  const Bags bags = task.bags;
  const size_t tail = run.tail;
  const size_t quiet = first_vector == 0 ? run.quiet : 0;
  const size_t depth = run.depth;

  const size_t skipped_bytes = Codec<kFormat>::Offset(first_vector) - HeaderBytes(kFormat);
  const uintptr_t tiles = reinterpret_cast<uintptr_t>(rows) + skipped_bytes;
  using Sum = Accumulator<kFormat, kVectors, kWeighted>;
  const auto add = [&](Sum& sum, size_t i) HWY_ATTR __attribute__((always_inline)) {
    if (HWY_LIKELY(i < tail)) {
      Prefetch<RowBytes(kFormat, kVectors * kLanes)>(
          tiles + static_cast<uintptr_t>(ReadId<Id>(bags, i + depth)) * stride);
    } else if (i < quiet) {
      Prefetch(run.beyond[i - tail]);
    }
    const auto id = ReadId<Id>(bags, i);
    if (HWY_LIKELY(id >= 0)) {
      sum.Add(rows + static_cast<size_t>(id) * stride, ReadWeight<Id, kWeighted>(bags, i));
    }
  };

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
  const auto store = [&](Sum& sum, uint32_t bag, uint32_t divisor) HWY_ATTR
      __attribute__((always_inline)) {
        sum.Store(divisor, reinterpret_cast<float*>(out));
        out += out_step;
        if (!direct) StoreBag(task, bag, first_column, {staged, columns});
      };

  const uint32_t* const offsets = task.bags.offsets;
  const uint32_t end_bag = run.end_bag;
  if (offsets == nullptr) {
    for (uint32_t bag = run.begin_bag; bag < end_bag; ++bag) {
      Sum sum(first_vector);
      add(sum, bag);
      sum.FoldBias();
      store(sum, bag, 1);
    }
    return;
  }
  const bool mean = task.mean;
  size_t i = offsets[run.begin_bag];
  for (uint32_t bag = run.begin_bag; bag < end_bag; ++bag) {
    const size_t end = offsets[bag + 1];
    const auto length = static_cast<uint32_t>(end - i);
    Sum sum(first_vector);
    while (i < end) {
      const size_t stop = HasScale(kFormat) ? std::min(end, i + kRowsPerBias) : end;
      do {
        add(sum, i);
      } while (++i < stop);
      sum.FoldBias();
    }
    store(sum, bag, mean ? length : 1);
  }
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
