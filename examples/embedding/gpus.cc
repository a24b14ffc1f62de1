// Says which GPU an engine could use. To use it, put its executor in EngineOptions::gpus.
#include <iostream>

#include "sparch/devices.h"

int main() {
  const absl::StatusOr<sparch::Gpu> gpu = sparch::OpenGpu();
  std::cout << (gpu.ok() ? gpu->description : "none: " + std::string(gpu.status().message()))
            << '\n';
  return 0;
}
