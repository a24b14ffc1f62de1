#include "server/device.h"

#include "base/status.h"
#include "kernels/cpu/targets.h"
#include "sparch/devices.h"

namespace sparch::server {

absl::StatusOr<Devices> OpenDevices(const std::string& choice, int cores,
                                    const std::function<void(const absl::Status&)>& on_broken) {
  Devices devices{.cpu = MakeCpuExecutor(cores)};
  std::string why_no_more;
  // The first GPU is always opened, because the error says why there is none.
  for (int device = 0; choice != "cpu" && (device == 0 || device < CountGpus()); ++device) {
    const absl::StatusOr<Gpu> gpu = OpenGpu({.device = device, .on_broken = on_broken});
    if (!gpu.ok() && device == 0 && choice == "cuda") return At(gpu.status(), "--device cuda");
    if (!gpu.ok()) {
      why_no_more =
          Cat(device == 0 ? " (no GPU: " : " (no more GPUs: ", gpu.status().message(), ")");
      break;
    }
    devices.description += gpu->description + ", ";
    devices.gpus.push_back(gpu->executor);
    if (device > 0) continue;
    devices.output_memory = gpu->output_memory;
    devices.pinned_outputs = true;
  }
  devices.description += Cat(devices.gpus.empty() ? "" : "and ", "the CPU, with ",
                             cpu::ActiveTarget(), " kernels", why_no_more);
  return devices;
}

}  // namespace sparch::server
