#include "sparch/devices.h"
#include "tests/support/backend.h"
#include "tests/support/cuda_simulator/control.h"

namespace sparch::test {

std::vector<Backend> Backends() {
  const auto backend = [](const char* name, simulator::Order order, size_t slot_bytes) {
    return Backend{name, [=] {
                     simulator::Reset({.order = order});
                     // This is not the default device, so a thread that forgets to select it fails.
                     const Gpu gpu = OpenGpu({1, 2, slot_bytes, slot_bytes}).value();
                     return Backend::Opened{gpu.executor, gpu.output_memory};
                   }};
  };
  return {backend("Ascending", simulator::Order::kAscending, 1 << 20),
          backend("DescendingInTinySlots", simulator::Order::kDescending, 16),
          backend("Shuffled", simulator::Order::kShuffled, 1 << 20)};
}

}  // namespace sparch::test
