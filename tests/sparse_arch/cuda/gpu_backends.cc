#include "sparch/devices.h"
#include "tests/support/backend.h"

namespace sparch::test {

std::vector<Backend> Backends() {
  const auto backend = [](const char* name, const GpuOptions& options) {
    return Backend{name, [options] {
                     const Gpu gpu = OpenGpu(options).value();
                     return Backend::Opened{gpu.executor, gpu.output_memory};
                   }};
  };
  // Slots that are hardly larger than their requests let compute-sanitizer see an overrun.
  return {backend("GPU", {}),
          backend("TinySlots", {.slot_input_bytes = 16, .slot_output_bytes = 16})};
}

}  // namespace sparch::test
