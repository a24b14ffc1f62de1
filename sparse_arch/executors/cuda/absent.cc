// Replaces the rest of this folder in a build without CUDA.
#include "sparch/devices.h"

namespace sparch {

int CountGpus() { return 0; }

absl::StatusOr<Gpu> OpenGpu(const GpuOptions& /*options*/) {
  return absl::UnimplementedError(
      "this build has no CUDA; install the CUDA toolkit, 12 or later, and run scripts/build again");
}

}  // namespace sparch
