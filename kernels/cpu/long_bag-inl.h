// Pools a bag that has too many ids to list at once, or is too much work to do without a chance to
// stop. It gets the same additions in the same order as a short one, and so the same bits.
// Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_LONG_BAG_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#undef SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#else
#define SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#endif

#include <algorithm>

#include "hwy/highway.h"
#include "kernels/cpu/pacer.h"
#include "kernels/cpu/pool-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// One walk through a long bag's rows covers this many columns.
inline constexpr size_t kWalkColumns = 2048;
static_assert(kIdsPerPass % kRowsPerBias == 0 && RowList::kMaxTaken % kRowsPerBias == 0);

template <RowFormat kFormat, size_t kVectors>
HWY_NOINLINE void AddToTile(const Run& run, uint32_t ids, size_t first_vector, float* sums) {
  Accumulator<kFormat, kVectors, Loop::kWeighted> sum(run, first_vector);
  sum.Restore(sums);
  sum.Add(0, ids);
  sum.Save(sums);
}

// Writes the bag's columns from `first_column` on to `values`, which is padded to whole vectors.
template <RowFormat kFormat>
bool SumLongBag(const PoolTask& task, uint32_t bag, size_t first_column, std::span<float> values,
                RowList& list, Pacer& pacer) {
  const size_t first_vector = first_column / kLanes;
  const size_t vectors = CountVectors(values.size());
  const size_t bytes = std::max(RowBytes(kFormat, values.size()), kCacheLine);
  std::fill_n(values.data(), vectors * kLanes, 0);

  Run run{&task};
  const uint32_t step = IsOneTile(vectors) ? RowList::kMaxTaken : kIdsPerPass;
  const size_t end = BagStart(task.bags, bag + 1);
  for (size_t i = BagStart(task.bags, bag); i < end; i += step) {
    const auto ids = static_cast<uint32_t>(std::min<size_t>(step, end - i));
    if (!pacer.Allow(ids * bytes)) return false;
    run.rows = list.Take(ids);
    run.weights = task.bags.weights != nullptr ? task.bags.weights + i : kOnes.data();
    ForEachTile(0, vectors, [&]<size_t kVectors>(size_t v) {
      AddToTile<kFormat, kVectors>(run, ids, first_vector + v, values.data() + v * kLanes);
    });
  }
  Accumulator<kFormat, 1, Loop::kWeighted> sum(run, 0);
  for (size_t v = 0; v < vectors; ++v) {
    sum.Restore(values.data() + v * kLanes);
    sum.Finish(task.mean ? BagLength(task.bags, bag) : 1, values.data() + v * kLanes);
  }
  return true;
}

// Stores `values` one row at a time, because a request-only bag may be repeated a million times.
inline bool StoreLongBag(const PoolTask& task, uint32_t bag, size_t first_column,
                         std::span<const float> values, Pacer& pacer) {
  constexpr size_t kTile = kMaxVectors * kLanes;
  for (uint32_t d = 0; d < task.num_destinations; ++d) {
    const PoolTask one{.destinations = task.destinations + d,
                       .num_destinations = 1,
                       .output_type = task.output_type};
    const bool repeated = d >= task.num_destinations - task.num_repeated;
    const uint32_t end = repeated ? task.repeats[bag + 1] : bag + 1;
    for (uint32_t row = repeated ? task.repeats[bag] : bag; row < end; ++row) {
      if (!pacer.Allow(std::max(values.size_bytes(), kCacheLine))) return false;
      for (size_t c = 0; c < values.size(); c += kTile)
        StoreBag(one, row, first_column + c, values.subspan(c, std::min(kTile, values.size() - c)));
    }
  }
  return true;
}

// Pools a bag of the list's task `index`. Returns false if the pacer has stopped it.
template <RowFormat kFormat>
bool PoolLongBag(const PoolTask& task, size_t index, uint32_t bag, RowList& list, Pacer& pacer) {
  HWY_ALIGN float staged[kWalkColumns];
  for (size_t column = 0; column < task.table.dim; column += kWalkColumns) {
    if (column > 0) list.Seek(index, bag);
    const std::span values(staged, std::min(kWalkColumns, task.table.dim - column));
    if (!SumLongBag<kFormat>(task, bag, column, values, list, pacer) ||
        !StoreLongBag(task, bag, column, values, pacer))
      return false;
  }
  return true;
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
