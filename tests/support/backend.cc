#include "tests/support/backend.h"

#include <algorithm>

#include "tests/support/oracle.h"
#include "tests/support/spy_executor.h"

namespace sparch::test {

absl::StatusOr<Lease> PoisonedOutputs::Allocate(size_t bytes) {
  absl::StatusOr<Lease> lease = pool_.Allocate(bytes);
  if (lease.ok()) std::ranges::fill(lease->bytes().first(bytes), std::byte{0xFF});
  return lease;
}

void Conformance::Load(const TestModel& model, const Limits& limits) {
  engine_ = backend_.load(model, {.limits = limits, .executor = executor_, .gpus = gpus_});
}

void Conformance::Spy(const std::function<void(const Work&)>& spy) {
  executor_ = std::make_shared<SpyExecutor>(executor_, spy);
  for (std::shared_ptr<Executor>& gpu : gpus_) gpu = std::make_shared<SpyExecutor>(gpu, spy);
}

absl::Status Conformance::Run(const Request& request) {
  return engine_->Run(request, outputs_, result_);
}

testing::AssertionResult Conformance::RunsCorrectly(const TestModel& model,
                                                    const TestRequest& request) {
  const absl::Status status = Run(request);
  return status.ok() ? MatchesOracle(result_, model, request)
                     : testing::AssertionFailure() << status;
}

}  // namespace sparch::test
