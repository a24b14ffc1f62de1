#include "sparch/devices.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/model_folder.h"
#include "tests/support/backend.h"
#include "tests/support/delayed_store.h"
#include "tests/support/random_case.h"

namespace sparch::test {
namespace {

// The backend shares outputs with a CPU executor, and some tables are gathered from a store.
TEST_P(Conformance, PlacementDoesNotChangeResults) {
  const std::array executors = {executor_, executor_, MakeCpuExecutor()};
  for (uint64_t seed = 1; seed <= 40; ++seed) {
    Random random(seed);
    const TestModel model = RandomModel(random);
    EngineOptions options;
    const ModelFolder folder = ModelFolder::Open(model.path()).value();
    for (const TableFile& file : folder.tables) {
      const auto store = std::make_shared<DelayedStore>(file);
      store->Open();
      options.placements.push_back({{random.Pick(executors), random.OneIn(2) ? store : nullptr}});
    }
    engine_ = model.Load(options);
    for (int n = 0; n < 3; ++n)
      ASSERT_TRUE(RunsCorrectly(model, RandomRequest(model, random))) << "seed " << seed;
  }
}

}  // namespace
}  // namespace sparch::test
