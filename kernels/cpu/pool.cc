// Cuts tasks into tiles, and picks the loop that was compiled for each.
#include "kernels/cpu/pool.h"

#include <algorithm>
#include <array>
#include <bit>

#include "kernels/cpu/run.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pool.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/pool-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {
namespace {

// A row wider than the registers takes several passes. They cover about this many ids each, so
// that the pieces of a row are read close together.
constexpr uint32_t kIdsPerPass = 32;

// The targets that only old processors use get the generic loop, which leaves a quarter as much to
// compile. So do all targets in a build with a sanitizer.
#if defined(SPARCH_GENERIC_KERNELS) || HWY_TARGET == HWY_SSE4 || HWY_TARGET == HWY_EMU128 || \
    HWY_TARGET == HWY_SCALAR
constexpr bool kGeneric = true;
#else
constexpr bool kGeneric = false;
#endif

template <RowFormat kFormat, typename Id, bool kWeighted, size_t kVectors = kMaxVectors>
HWY_INLINE void PoolColumns(const Run& run, size_t first_vector, size_t vectors) {
  for (; first_vector + kVectors <= vectors; first_vector += kVectors) {
    PoolTile<kFormat, kVectors, Id, kWeighted>(run, first_vector);
  }
  if constexpr (kVectors > 1) {
    PoolColumns<kFormat, Id, kWeighted, kVectors / 2>(run, first_vector, vectors);
  }
}

template <RowFormat kFormat, typename Id, bool kWeighted>
void PoolPasses(const Run& run) {
  const Bags& bags = run.task->bags;
  const size_t vectors = (run.task->table.dim + kLanes - 1) / kLanes;
  const bool one_pass = vectors <= kMaxVectors && std::has_single_bit(vectors);
  for (Run pass = run; pass.begin_bag < run.end_bag; pass.begin_bag = pass.end_bag) {
    pass.end_bag = one_pass ? run.end_bag : pass.begin_bag + 1;
    const uint32_t first_id = BagStart(bags, pass.begin_bag);
    while (pass.end_bag < run.end_bag && BagStart(bags, pass.end_bag) - first_id < kIdsPerPass) {
      ++pass.end_bag;
    }
    PoolColumns<kFormat, Id, kWeighted>(pass, 0, vectors);
  }
}

template <RowFormat kFormat, typename Id>
void PoolIds(const Run& run) {
  if (run.task->bags.weights != nullptr) {
    PoolPasses<kFormat, Id, true>(run);
  } else {
    PoolPasses<kFormat, Id, false>(run);
  }
}

template <RowFormat kFormat>
void PoolFormat(const Run& run) {
  if constexpr (kGeneric) {
    PoolPasses<kFormat, AnyId, true>(run);
  } else if (run.task->bags.id_type == DataType::kInt64) {
    PoolIds<kFormat, int64_t>(run);
  } else {
    PoolIds<kFormat, int32_t>(run);
  }
}

}  // namespace

void PoolRun(const Run& run) {
  // In RowFormat's order.
  static constexpr void (*kByFormat[])(const Run&) = {
      PoolFormat<RowFormat::kFp32>, PoolFormat<RowFormat::kFp16>, PoolFormat<RowFormat::kBf16>,
      PoolFormat<RowFormat::kFp8>,  PoolFormat<RowFormat::kInt8>, PoolFormat<RowFormat::kInt4>,
      PoolFormat<RowFormat::kInt2>};
  kByFormat[static_cast<size_t>(run.task->table.format)](run);
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {
namespace {

HWY_EXPORT(PoolRun);

}  // namespace

void Pool(std::span<const PoolTask> tasks, Share share) {
  if (tasks.empty()) return;
  const Part part = PartOf(tasks, share);
  // Each run asks for as many rows of later heads as its own head had, so the walk through the
  // heads stays ahead by what is asked for here.
  uint32_t lead = 0;
  for (const PoolTask& task : part.tasks) lead = std::max(lead, PrefetchDepth(task.table));
  std::array<Extent, kMaxPrefetchDepth> rows;
  Heads heads(part);
  heads.Take(std::span(rows).first(lead));
  for (const Extent& row : std::span(rows).first(lead)) Prefetch(row);

  for (size_t index = 0; index < part.tasks.size(); ++index) {
    Run run = RunOf(part, index);
    heads.Take(std::span(rows).first(HeadSize(run)));
    run.beyond = rows.data();
    HWY_DYNAMIC_DISPATCH(PoolRun)(run);
  }
}

}  // namespace sparch::cpu
#endif
