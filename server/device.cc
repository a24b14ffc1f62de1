#include "server/device.h"

#include "base/status.h"
#include "kernels/cpu/targets.h"
#include "sparse_arch/executors/cpu_executor.h"
#include "sparse_arch/executors/cuda/cuda_executor.h"

namespace sparch::server {

absl::StatusOr<Device> OpenDevice(const std::string& choice, int cores,
                                  std::function<void(const absl::Status&)> on_broken) {
  std::string description = Cat("the CPU, with ", cpu::ActiveTarget(), " kernels");
  if (choice != "cpu") {
    const absl::StatusOr<Gpu> gpu = OpenGpu({.on_broken = std::move(on_broken)});
    if (gpu.ok())
      return Device{"cuda:0", gpu->description, gpu->executor, gpu->output_memory, SIZE_MAX, false};
    if (choice == "cuda") return At(gpu.status(), "--device cuda");
    description += Cat(" (no GPU: ", gpu.status().message(), ")");
  }
  return Device{"cpu", description, MakeCpuExecutor(cores)};
}

}  // namespace sparch::server
