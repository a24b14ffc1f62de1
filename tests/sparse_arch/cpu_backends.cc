#include "kernels/cpu/targets.h"
#include "sparch/devices.h"
#include "tests/support/backend.h"

namespace sparch::test {

std::vector<Backend> Backends() {
  std::vector<Backend> backends;
  for (const std::string& target : cpu::Targets()) {
    backends.push_back({target, [target] {
                          EXPECT_TRUE(cpu::UseTarget(target));
                          EXPECT_EQ(cpu::ActiveTarget(), target);
                          return Backend::Opened{MakeCpuExecutor(3)};
                        }});
  }
  return backends;
}

}  // namespace sparch::test
