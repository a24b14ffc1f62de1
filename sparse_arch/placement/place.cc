#include "sparse_arch/placement/place.h"

#include <map>

#include "base/resources.h"
#include "base/status.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/stores/cached_store.h"
#include "sparse_arch/stores/open_store.h"

namespace sparch {
namespace {

absl::StatusOr<std::vector<Placement>> PlaceTable(const ModelFolder& folder, size_t table,
                                                  const TablePlan& plan,
                                                  std::span<const std::shared_ptr<Executor>> gpus) {
  std::vector<Placement> placements;
  std::map<Home::Kind, std::shared_ptr<RowStore>> stores;
  for (const ShardPlan& shard : plan.shards) {
    Placement& placement = placements.emplace_back(Placement{.columns = shard.columns.size()});
    if (shard.home.kind == Home::kGpu) placement.executor = gpus[*shard.home.gpu];
    if (!shard.home.is_store()) continue;
    std::shared_ptr<RowStore>& store = stores[shard.home.kind];
    absl::StatusOr<std::shared_ptr<RowStore>> opened =
        store != nullptr ? store : OpenStore(folder, table, shard.home.kind);
    if (!opened.ok()) return opened.status();
    store = *opened;
    opened = WithCache(store, RowPart::Of(folder.schema.tables[table], shard.columns),
                       shard.cache_bytes);
    if (!opened.ok()) return opened.status();
    placement.store = *opened;
  }
  return placements;
}

}  // namespace

absl::StatusOr<std::vector<std::vector<Placement>>> Place(
    const ModelFolder& folder, const MemoryPlan& plan,
    std::span<const std::shared_ptr<Executor>> gpus) {
  std::vector<std::vector<Placement>> placements;
  for (size_t t = 0; t < plan.tables.size(); ++t) {
    absl::StatusOr<std::vector<Placement>> table = PlaceTable(folder, t, plan.tables[t], gpus);
    if (!table.ok()) return At(table.status(), "table ", Quote(folder.schema.tables[t].name));
    placements.push_back(*std::move(table));
  }
  return placements;
}

absl::StatusOr<std::vector<std::vector<Placement>>> PlanAndPlace(
    const ModelFolder& folder, std::span<const std::shared_ptr<Executor>> gpus) {
  Capacity capacity{.ram = UsableMemory()};
  capacity.caches = UsualCacheBytes(capacity.ram);
  for (const std::shared_ptr<Executor>& gpu : gpus) {
    const absl::StatusOr<size_t> free = gpu->FreeBytes();
    if (!free.ok()) return free.status();
    capacity.gpus.push_back(*free);
  }
  const absl::StatusOr<MemoryPlan> plan = PlanMemory(folder, capacity);
  if (!plan.ok()) return plan.status();
  if (!plan->fits()) return absl::ResourceExhaustedError(plan->Explain());
  return Place(folder, *plan, gpus);
}

}  // namespace sparch
