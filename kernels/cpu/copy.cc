#include "kernels/cpu/copy.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/prefetch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/copy.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

void CopyValues(std::span<const float> values, DataType type, std::byte* out, const float* next) {
  const auto copy = [type](const float* from, void* to) HWY_ATTR {
    const Floats floats = hn::LoadU(F32(), from);
    if (type == DataType::kFp32) return hn::StoreU(floats, F32(), static_cast<float*>(to));
    hn::StoreU(type == DataType::kFp16 ? NarrowToFp16(floats) : NarrowToBf16(floats), U16(),
               static_cast<uint16_t*>(to));
  };
  const size_t size = SizeOf(type);
  size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    if (next != nullptr) PrefetchLine<Fetch::kNear>(reinterpret_cast<uintptr_t>(next + i));
    copy(&values[i], out + i * size);
  }
  if (i == values.size()) return;
  float rest[kLanes] = {};
  std::copy_n(&values[i], values.size() - i, rest);
  HWY_ALIGN std::byte converted[sizeof(rest)];
  copy(rest, converted);
  std::memcpy(out + i * size, converted, (values.size() - i) * size);
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {

HWY_EXPORT(CopyValues);

void CopyFloats(std::span<const float> values, DataType type, std::byte* out, const float* next) {
  HWY_DYNAMIC_DISPATCH(CopyValues)(values, type, out, next);
}

}  // namespace sparch::cpu
#endif
