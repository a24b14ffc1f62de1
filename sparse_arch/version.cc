#include "sparse_arch/version.h"

#include "kernels/cpu/targets.h"
#include "sparse_arch/head/graph.h"

namespace sparch {

std::string Version(const std::string& more) {
  return "sparch " SPARCH_VERSION " (CPU kernels: " + cpu::ActiveTarget() +
         "; " SPARCH_CUDA_BUILD "; " + Graph::Library() + (more.empty() ? "" : "; " + more) + ")";
}

std::string VersionNumber() { return SPARCH_VERSION; }

}  // namespace sparch
