#include "kernels/cpu/scan.h"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>

#include "kernels/cpu/prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/scan.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

template <typename Id>
bool AllInRangeOf(const Id* ids, size_t count, int64_t rows) {
  const hn::ScalableTag<Id> d;
  const auto last = static_cast<Id>(std::min<int64_t>(rows - 1, std::numeric_limits<Id>::max()));
  // The sign bit of id | (last - id) is set exactly for ids outside [0, last].
  auto signs = hn::Zero(d);
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto id = hn::LoadU(d, ids + i);
    signs = hn::Or(signs, hn::Or(id, hn::Sub(hn::Set(d, last), id)));
  }
  for (; i < count; ++i) {
    if (ids[i] < 0 || ids[i] > last) return false;
  }
  return hn::AllFalse(d, hn::Lt(signs, hn::Zero(d)));
}

template <typename Id>
bool ContainsOf(const Id* ids, size_t count, int64_t wanted) {
  if (!std::in_range<Id>(wanted)) return false;
  const hn::ScalableTag<Id> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= count; i += hn::Lanes(d)) {
    const auto equal = hn::Eq(hn::LoadU(d, ids + i), hn::Set(d, static_cast<Id>(wanted)));
    if (!hn::AllFalse(d, equal)) return true;
  }
  return std::find(ids + i, ids + count, wanted) != ids + count;
}

template <typename Id>
void ListRowsOf(const Id* ids, const TableView table, std::span<uintptr_t> addresses) {
  size_t i = 0;
#if HWY_TARGET != HWY_SCALAR
  // Few processors multiply 64-bit lanes, so each id is multiplied in two halves.
  const hn::ScalableTag<uint64_t> d;
  const hn::Repartition<uint32_t, decltype(d)> halves;
  const auto stride = hn::Set(halves, static_cast<uint32_t>(table.stride));
  const auto rows = hn::Set(d, RowAddress(table, 0));
  for (; table.stride <= UINT32_MAX && i + hn::Lanes(d) <= addresses.size(); i += hn::Lanes(d)) {
    const auto given = hn::LoadU(hn::Rebind<Id, decltype(d)>(), ids + i);
    hn::Vec<decltype(d)> id;
    if constexpr (sizeof(Id) == 8) {
      id = hn::BitCast(d, given);
    } else {
      id = hn::BitCast(d, hn::PromoteTo(hn::RebindToSigned<decltype(d)>(), given));
    }
    const auto low = hn::MulEven(hn::BitCast(halves, id), stride);
    const auto high = hn::MulEven(hn::BitCast(halves, hn::ShiftRight<32>(id)), stride);
    hn::StoreU(hn::Add(hn::Add(rows, low), hn::ShiftLeft<32>(high)), d, &addresses[i]);
  }
#endif
  for (; i < addresses.size(); ++i) addresses[i] = RowAddress(table, ids[i]);
}

}  // namespace

void ListTaskRows(const PoolTask& task, size_t first, uint32_t size, std::span<uintptr_t> addresses,
                  uint32_t* sizes) {
  if (task.bags.id_type == DataType::kInt64) {
    ListRowsOf(static_cast<const int64_t*>(task.bags.ids) + first, task.table, addresses);
  } else {
    ListRowsOf(static_cast<const int32_t*>(task.bags.ids) + first, task.table, addresses);
  }
  const hn::ScalableTag<uint32_t> d;
  size_t i = 0;
  for (; i + hn::Lanes(d) <= addresses.size(); i += hn::Lanes(d))
    hn::StoreU(hn::Set(d, size), d, sizes + i);
  std::fill(sizes + i, sizes + addresses.size(), size);
}

bool AllIdsInRange(const Bags& bags, int64_t rows) {
  return bags.id_type == DataType::kInt64
             ? AllInRangeOf(static_cast<const int64_t*>(bags.ids), bags.num_ids, rows)
             : AllInRangeOf(static_cast<const int32_t*>(bags.ids), bags.num_ids, rows);
}

bool ContainsId(const Bags& bags, int64_t id) {
  return bags.id_type == DataType::kInt64
             ? ContainsOf(static_cast<const int64_t*>(bags.ids), bags.num_ids, id)
             : ContainsOf(static_cast<const int32_t*>(bags.ids), bags.num_ids, id);
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {

HWY_EXPORT(AllIdsInRange);
HWY_EXPORT(ContainsId);
HWY_EXPORT(ListTaskRows);

bool AllInRange(const Bags& bags, int64_t rows) {
  return HWY_DYNAMIC_DISPATCH(AllIdsInRange)(bags, rows);
}

bool Contains(const Bags& bags, int64_t id) { return HWY_DYNAMIC_DISPATCH(ContainsId)(bags, id); }

void ListRows(const PoolTask& task, size_t first, uint32_t size, std::span<uintptr_t> addresses,
              uint32_t* sizes) {
  HWY_DYNAMIC_DISPATCH(ListTaskRows)(task, first, size, addresses, sizes);
}

}  // namespace sparch::cpu
#endif
