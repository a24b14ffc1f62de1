// Pools a bag that is too much work to do without a chance to stop. The sums stay in memory instead
// of registers, but get the same additions in the same order, and so the same bits.
// Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_LONG_BAG_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#undef SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#else
#define SPARCH_KERNELS_CPU_LONG_BAG_INL_H
#endif

#include <algorithm>
#include <array>

#include "hwy/highway.h"
#include "kernels/cpu/pacer.h"
#include "kernels/cpu/pool-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// One pass over a long bag covers this many columns.
inline constexpr size_t kPassColumns = 1024;

// Writes the bag's columns from `first_column` on to `values`, which is padded to whole vectors.
template <RowFormat kFormat>
bool SumLongBag(const PoolTask& task, uint32_t bag, size_t first_column, std::span<float> values,
                Pacer& pacer) {
  const size_t first_vector = first_column / kLanes;
  const size_t vectors = (values.size() + kLanes - 1) / kLanes;
  Accumulator<kFormat, 1, true> sums[kPassColumns / kLanes];
  for (size_t v = 0; v < vectors; ++v) sums[v] = Accumulator<kFormat, 1, true>(first_vector + v);

  const TableView& table = task.table;
  const Bags bags = task.bags;
  const size_t skipped_bytes = Codec<kFormat>::Offset(first_vector) - HeaderBytes(kFormat);
  const size_t bytes = RowBytes(kFormat, static_cast<uint32_t>(values.size()));
  const size_t depth = PrefetchDepth(table);
  const size_t end = BagStart(bags, bag + 1);
  for (size_t i = BagStart(bags, bag); i < end;) {
    if (!pacer.Allow(kRowsPerBias * std::max(bytes, kCacheLine))) return false;
    for (const size_t stop = std::min(end, i + kRowsPerBias); i < stop; ++i) {
      if (i + depth < end)
        Prefetch({RowAddress(table, IdAt(bags, i + depth)) + skipped_bytes, bytes});
      const int64_t id = IdAt(bags, i);
      if (id < 0) continue;
      const std::byte* row = table.rows + static_cast<size_t>(id) * table.stride;
      const float weight = ReadWeight<AnyId, true>(bags, i);
      for (size_t v = 0; v < vectors; ++v) sums[v].Add(row, weight);
    }
    for (size_t v = 0; v < vectors; ++v) sums[v].FoldBias();
  }
  for (size_t v = 0; v < vectors; ++v)
    sums[v].Store(task.mean ? BagLength(bags, bag) : 1, values.data() + v * kLanes);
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

// Returns false if the pacer has stopped it.
inline bool PoolLongBag(const PoolTask& task, uint32_t bag, Pacer& pacer) {
  // In RowFormat's order.
  static constexpr std::array kByFormat = {
      SumLongBag<RowFormat::kFp32>, SumLongBag<RowFormat::kFp16>, SumLongBag<RowFormat::kBf16>,
      SumLongBag<RowFormat::kFp8>,  SumLongBag<RowFormat::kInt8>, SumLongBag<RowFormat::kInt4>,
      SumLongBag<RowFormat::kInt2>};
  const auto sum = kByFormat.at(static_cast<size_t>(task.table.format));
  HWY_ALIGN float staged[kPassColumns];
  for (size_t column = 0; column < task.table.dim; column += kPassColumns) {
    const std::span values(staged, std::min(kPassColumns, task.table.dim - column));
    if (!sum(task, bag, column, values, pacer) || !StoreLongBag(task, bag, column, values, pacer))
      return false;
  }
  return true;
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
