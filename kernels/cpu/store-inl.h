// Stores a pooled bag at its destinations. Highway includes this file once per target.
#if defined(SPARCH_KERNELS_CPU_STORE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SPARCH_KERNELS_CPU_STORE_INL_H
#undef SPARCH_KERNELS_CPU_STORE_INL_H
#else
#define SPARCH_KERNELS_CPU_STORE_INL_H
#endif

#include <cstring>
#include <span>

#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/pool_task.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

// The most vectors that one pass over a bag keeps in registers.
inline constexpr size_t kMaxVectors = kLanes == 16 ? 16 : 8;
// An output's lines are prefetched this many rows before they are written.
inline constexpr size_t kOutputDepth = 8;

// memcpy of an even, positive size in pieces of fixed size, which inline. The last two overlap.
template <size_t kPiece = 64>
HWY_INLINE void CopyShort(std::byte* to, const std::byte* from, size_t size) {
  if constexpr (kPiece > 2) {
    if (size < kPiece) return CopyShort<kPiece / 2>(to, from, size);
  }
  using Bytes = hn::CappedTag<uint8_t, kPiece>;
  const auto copy = [to, from](size_t at) HWY_ATTR {
    if constexpr (hn::MaxLanes(Bytes()) == kPiece) {
      const auto piece = hn::LoadU(Bytes(), reinterpret_cast<const uint8_t*>(from + at));
      hn::StoreU(piece, Bytes(), reinterpret_cast<uint8_t*>(to + at));
    } else {
      std::memcpy(to + at, from + at, kPiece);
    }
  };
  for (size_t at = 0; at + kPiece < size; at += kPiece) copy(at);
  copy(size - kPiece);
}

// Converts `values`, the result of `bag` from `first_column` on, and stores it at every
// destination. `values` is aligned and padded to whole vectors.
HWY_NOINLINE inline void StoreBag(const PoolTask& task, uint32_t bag, size_t first_column,
                                  std::span<const float> values) {
  HWY_ALIGN uint16_t halves[kMaxVectors * kLanes];
  const auto* from = reinterpret_cast<const std::byte*>(values.data());
  if (task.output_type != DataType::kFp32) {
    for (size_t i = 0; i < values.size(); i += kLanes) {
      const Floats floats = hn::Load(F32(), values.data() + i);
      hn::Store(task.output_type == DataType::kFp16 ? NarrowToFp16(floats) : NarrowToBf16(floats),
                U16(), halves + i);
    }
    from = reinterpret_cast<const std::byte*>(halves);
  }
  const size_t element = SizeOf(task.output_type);
  const auto store = [&](const Destination& to, size_t row) HWY_ATTR {
    std::byte* out = to.base + row * to.row_stride + (to.column + first_column) * element;
    Prefetch<Fetch::kForWriting>(reinterpret_cast<uintptr_t>(out) + kOutputDepth * to.row_stride,
                                 values.size() * element);
    CopyShort(out, from, values.size() * element);
  };
  const std::span destinations(task.destinations, task.num_destinations);
  for (const Destination& to : destinations.first(task.num_destinations - task.num_repeated))
    store(to, bag);
  if (task.num_repeated == 0) return;
  for (size_t row = task.repeats[bag], end = task.repeats[bag + 1]; row < end; ++row) {
    for (const Destination& to : destinations.last(task.num_repeated)) store(to, row);
  }
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
