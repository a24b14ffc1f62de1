#include "sparse_arch/golden/renew.h"

#include <algorithm>
#include <cmath>

#include "kernels/reference.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/stores/open_store.h"

namespace sparch {
namespace {

// Writes fp32 outputs, which are the exact results or, if `tolerances` is set, their error bounds.
class ReferenceExecutor final : public Executor {
 public:
  absl::StatusOr<Table> Load(const TableFile& /*file*/) override {
    return absl::UnimplementedError("the reference pools only gathered rows");
  }

  void Pool(const Work& work, const Context& /*context*/, Done done) override {
    for (const PoolTask& task : work.tasks) {
      for (uint32_t bag = 0; bag < task.bags.num_bags; ++bag) PoolBag(task, bag);
    }
    done(absl::OkStatus());
  }

  bool tolerances = false;

 private:
  void PoolBag(const PoolTask& task, uint32_t bag) const {
    const std::vector<reference::Value> values =
        reference::PoolBag(task.table, task.bags, bag, task.mean);
    for (uint32_t d = 0; d < task.num_destinations; ++d) {
      const Destination& to = task.destinations[d];
      const bool repeated = d >= task.num_destinations - task.num_repeated;
      const uint32_t end = repeated ? task.repeats[bag + 1] : bag + 1;
      for (uint32_t row = repeated ? task.repeats[bag] : bag; row < end; ++row) {
        std::ranges::transform(
            values, reinterpret_cast<float*>(to.base + row * to.row_stride) + to.column,
            [this](reference::Value value) {
              // The second term allows for rounding the exact value to fp32.
              const double tolerance = value.error + std::abs(value.exact) * 0x1p-23;
              return static_cast<float>(tolerances ? tolerance : value.exact);
            });
      }
    }
  }
};

// A head's tolerances come from the exporter. They grow in proportion to its largest output.
void ScaleTolerances(const v1::GoldenRequest::Key& old, v1::GoldenRequest::Key& key) {
  const auto largest = [](const auto& values) {
    float result = 0;
    for (const float value : values) result = std::max(result, std::abs(value));
    return result;
  };
  const float growth = largest(key.values()) / largest(old.values());
  if (!std::isfinite(growth) || growth <= 1) return;
  for (float& tolerance : *key.mutable_tolerances()) tolerance *= growth;
}

}  // namespace

absl::StatusOr<v1::GoldenRequests> RenewGolden(const std::string& folder,
                                               const v1::GoldenRequests& old) {
  const auto executor = std::make_shared<ReferenceExecutor>();
  const absl::StatusOr<ModelFolder> opened = ModelFolder::Open(folder);
  if (!opened.ok()) return opened.status();
  const auto placements = OpenAllRows(*opened);
  if (!placements.ok()) return placements.status();
  const auto engine = Engine::Load(*opened, {.executor = executor, .placements = *placements});
  if (!engine.ok()) return engine.status();
  v1::GoldenRequests golden = old;
  golden.set_source("sparch's float64 reference");
  for (v1::GoldenRequest& request : *golden.mutable_requests()) {
    v1::GoldenRequest bounds = request;
    const v1::GoldenRequest before = request;
    executor->tolerances = true;
    if (auto status = RunGolden(**engine, bounds); !status.ok()) return status;
    executor->tolerances = false;
    if (auto status = RunGolden(**engine, request); !status.ok()) return status;
    for (int k = 0; k < request.keys_size(); ++k) {
      v1::GoldenRequest::Key& key = *request.mutable_keys(k);
      if (key.from_head()) {
        ScaleTolerances(before.keys(k), key);
      } else {
        *key.mutable_tolerances() = bounds.keys(k).values();
      }
    }
  }
  return golden;
}

}  // namespace sparch
