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
#include "kernels/cpu/long_bag-inl.h"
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
HWY_EXPORT(PoolLongBag);

// Returns where the piece of `run` that starts at `begin` ends. That is `begin` for a long bag.
uint32_t EndOfPiece(const Run& run, uint32_t begin) {
  uint32_t end = begin;
  for (uint32_t step = std::bit_floor(run.end_bag - begin); step > 0; step /= 2) {
    if (step <= run.end_bag - end && Cost(*run.task, begin, end + step) <= kPieceBytes) end += step;
  }
  return end;
}

// Runs that are at most a piece are pooled here. For each other run it calls `cut`.
template <typename Cut>
bool PoolPart(const Part& part, Pacer& pacer, const Cut& cut) {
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
    const uint64_t cost = Cost(*run.task, run.begin_bag, run.end_bag);
    if (cost > kPieceBytes ? !cut(run) : !pacer.Allow(cost)) return false;
    if (cost <= kPieceBytes) HWY_DYNAMIC_DISPATCH(PoolRun)(run);
  }
  return true;
}

bool PoolInPieces(const Run& run, Pacer& pacer) {
  const auto never = [](const Run& /*piece*/) { return false; };
  for (uint32_t bag = run.begin_bag; bag < run.end_bag;) {
    const uint32_t end = EndOfPiece(run, bag);
    const bool done = end > bag ? PoolPart({{run.task, 1}, bag, end}, pacer, never)
                                : HWY_DYNAMIC_DISPATCH(PoolLongBag)(*run.task, bag, pacer);
    if (!done) return false;
    bag = std::max(end, bag + 1);
  }
  return true;
}

}  // namespace

bool Pool(std::span<const PoolTask> tasks, Share share, const std::function<bool()>& keep_going) {
  Pacer pacer(keep_going);
  const auto cut = [&](const Run& run) { return PoolInPieces(run, pacer); };
  return tasks.empty() || PoolPart(PartOf(tasks, share), pacer, cut);
}

}  // namespace sparch::cpu
#endif
