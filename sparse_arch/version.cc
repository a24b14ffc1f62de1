#include "sparse_arch/version.h"

#include "kernels/cpu/targets.h"

namespace sparch {

std::string Version() {
  return "sparch " SPARCH_VERSION " (CPU kernels: " + cpu::ActiveTarget() +
         "; " SPARCH_CUDA_BUILD ")";
}

std::string VersionNumber() { return SPARCH_VERSION; }

}  // namespace sparch
