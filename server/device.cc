#include "server/device.h"

#include "base/text.h"
#include "kernels/cpu/targets.h"
#include "sparse_arch/executors/cpu_executor.h"

namespace sparch::server {

absl::StatusOr<Device> OpenDevice(const std::string& choice, int cores) {
  if (choice == "cuda") return absl::UnimplementedError("--device cuda: this build has no CUDA");
  return Device{"cpu", Cat("the CPU, with ", cpu::ActiveTarget(), " kernels"),
                MakeCpuExecutor(cores)};
}

}  // namespace sparch::server
