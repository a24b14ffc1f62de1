#include "kernels/cpu/narrow.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/narrow.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {

void NarrowValues(std::span<const float> values, DataType type, uint16_t* out) {
  const auto narrow = [type](const float* from, uint16_t* to) HWY_ATTR {
    const Floats floats = hn::LoadU(F32(), from);
    hn::StoreU(type == DataType::kFp16 ? NarrowToFp16(floats) : NarrowToBf16(floats), U16(), to);
  };
  size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) narrow(&values[i], out + i);
  if (i == values.size()) return;
  float rest[kLanes] = {};
  uint16_t halves[kLanes];
  std::copy_n(&values[i], values.size() - i, rest);
  narrow(rest, halves);
  std::copy_n(halves, values.size() - i, out + i);
}

}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {

HWY_EXPORT(NarrowValues);

void Narrow(std::span<const float> values, DataType type, uint16_t* out) {
  HWY_DYNAMIC_DISPATCH(NarrowValues)(values, type, out);
}

}  // namespace sparch::cpu
#endif
