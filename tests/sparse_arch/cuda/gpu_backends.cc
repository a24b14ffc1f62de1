#include "sparse_arch/executors/cuda/cuda_executor.h"
#include "tests/support/backend.h"

namespace sparch::test {

std::vector<Backend> Backends() {
  return {{"GPU", [] {
             const Gpu gpu = OpenGpu().value();
             return Backend::Opened{gpu.executor, gpu.output_memory};
           }}};
}

}  // namespace sparch::test
