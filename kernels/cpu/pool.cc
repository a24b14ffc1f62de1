// Cuts tasks into runs, and picks the loop that was compiled for each.
#include "kernels/cpu/pool.h"

#include <algorithm>
#include <array>

#include "kernels/cpu/pacer.h"
#include "kernels/cpu/row_list.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pool.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/long_bag-inl.h"
#include "kernels/cpu/pool-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {
namespace {

// The targets that only old processors use get the weighted loop alone, which leaves less to
// compile. So do all targets in a build with a sanitizer.
#if defined(SPARCH_GENERIC_KERNELS) || HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_EMU128 || \
    HWY_TARGET == HWY_SCALAR
constexpr bool kAlwaysWeighted = true;
#else
constexpr bool kAlwaysWeighted = false;
#endif

// Returns where the run that starts at bag `begin` ends. That is `begin` for a long bag.
uint32_t EndOfRun(const PoolTask& task, uint32_t begin, uint32_t end) {
  const uint64_t last_id = uint64_t{BagStart(task.bags, begin)} + RowList::kMaxTaken;
  if (BagStart(task.bags, end) > last_id) {
    const uint32_t* offsets = task.bags.offsets;
    // Only empty bags could make a run of more bags than ids.
    const uint32_t most = begin + std::min(end - begin, RowList::kMaxTaken);
    end = offsets == nullptr
              ? most
              : std::upper_bound(offsets + begin, offsets + most + 1, last_id) - offsets - 1;
  }
  while (end > begin && Cost(task, begin, end) > kPieceBytes) end = begin + (end - begin) / 2;
  return end;
}

template <RowFormat kFormat>
bool PoolBags(const Part& part, size_t index, RowList& list, Pacer& pacer) {
  const PoolTask& task = part.tasks[index];
  if constexpr (!kAlwaysWeighted) {
    if (list.IsDirect(index)) {
      const Run all{&task, part.BeginBag(index), part.EndBag(index)};
      if (!pacer.Allow(Cost(task, all.begin_bag, all.end_bag))) return false;
      PoolRun<kFormat, Loop::kDirect>(all);
      return true;
    }
  }
  constexpr Loop kWithoutWeights = kAlwaysWeighted ? Loop::kWeighted : Loop::kUnweighted;
  for (uint32_t bag = part.BeginBag(index); bag < part.EndBag(index);) {
    const uint32_t end = EndOfRun(task, bag, part.EndBag(index));
    if (end == bag) {
      if (!PoolLongBag<kFormat>(task, index, bag++, list, pacer)) return false;
      continue;
    }
    if (!pacer.Allow(Cost(task, bag, end))) return false;
    const uint32_t first_id = BagStart(task.bags, bag);
    const Rows rows = list.Take(BagStart(task.bags, end) - first_id);
    if (task.bags.weights != nullptr) {
      PoolRun<kFormat, Loop::kWeighted>({&task, bag, end, rows, task.bags.weights + first_id});
    } else {
      PoolRun<kFormat, kWithoutWeights>({&task, bag, end, rows, kOnes.data()});
    }
    bag = end;
  }
  return true;
}

}  // namespace

bool PoolPart(const Part& part, Pacer& pacer) {
  // In RowFormat's order.
  static constexpr std::array kByFormat = {PoolBags<RowFormat::kFp32>, PoolBags<RowFormat::kFp16>,
                                           PoolBags<RowFormat::kBf16>, PoolBags<RowFormat::kFp8>,
                                           PoolBags<RowFormat::kInt8>, PoolBags<RowFormat::kInt4>,
                                           PoolBags<RowFormat::kInt2>};
  RowList list(part, /*allow_direct=*/!kAlwaysWeighted);
  for (size_t index = 0; index < part.tasks.size(); ++index) {
    const auto pool = kByFormat[static_cast<size_t>(part.tasks[index].table.format)];
    if (!pool(part, index, list, pacer)) return false;
  }
  return true;
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {

HWY_EXPORT(PoolPart);

bool Pool(std::span<const PoolTask> tasks, Share share, const std::function<bool()>& keep_going) {
  Pacer pacer(keep_going);
  return tasks.empty() || HWY_DYNAMIC_DISPATCH(PoolPart)(PartOf(tasks, share), pacer);
}

}  // namespace sparch::cpu
#endif
