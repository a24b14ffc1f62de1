#include "kernels/cpu/targets.h"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/targets.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace sparch::cpu::HWY_NAMESPACE {
int64_t ThisTarget() { return HWY_TARGET; }
}  // namespace sparch::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sparch::cpu {
namespace {

HWY_EXPORT(ThisTarget);

// Asked once, because Highway hides the others after UseTarget.
const std::vector<int64_t>& Supported() {
  static const std::vector<int64_t> kTargets = hwy::SupportedAndGeneratedTargets();
  return kTargets;
}

}  // namespace

const std::vector<std::string>& Targets() {
  static const std::vector<std::string> kNames = [] {
    std::vector<std::string> names;
    for (const int64_t target : Supported()) names.emplace_back(hwy::TargetName(target));
    return names;
  }();
  return kNames;
}

bool UseTarget(std::string_view target) {
  const auto found = std::ranges::find(Targets(), target);
  if (found == Targets().end()) return false;
  hwy::SetSupportedTargetsForTest(Supported()[found - Targets().begin()]);
  return true;
}

std::string ActiveTarget() { return hwy::TargetName(HWY_DYNAMIC_DISPATCH(ThisTarget)()); }

}  // namespace sparch::cpu
#endif
