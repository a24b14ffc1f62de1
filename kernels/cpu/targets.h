// The instruction sets ("targets") that the CPU kernels are compiled for.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace sparch::cpu {

// The targets that this CPU can run, best first: for example AVX3 (AVX-512), AVX2, SSE4, SCALAR.
const std::vector<std::string>& Targets();

// Makes the whole process use `target` instead of the best. False if it is not among Targets().
// No kernel may be running.
bool UseTarget(std::string_view target);

// The target that the kernels run on now.
std::string ActiveTarget();

}  // namespace sparch::cpu
