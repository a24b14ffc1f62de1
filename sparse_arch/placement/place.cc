#include "sparse_arch/placement/place.h"

#include <map>

#include "base/resources.h"
#include "base/status.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/stores/cached_store.h"
#include "sparse_arch/stores/open_store.h"

namespace sparch {
namespace {

absl::Status OpenTable(const ModelFolder& folder, size_t table, const TablePlacement& chosen,
                       const EngineOptions& options, std::vector<Placement>& shards) {
  std::map<Home::Kind, std::shared_ptr<RowStore>> stores;
  for (const ShardPlacement& shard : chosen.shards) {
    Placement& placement = shards.emplace_back(Placement{.columns = shard.columns.size()});
    if (shard.home.kind == Home::kGpu) placement.executor = options.gpus[*shard.home.gpu];
    if (!shard.home.is_store()) continue;
    std::shared_ptr<RowStore>& store = stores[shard.home.kind];
    auto opened =
        store != nullptr ? store : OpenStore(folder, table, shard.home.kind, options.memory_limit);
    if (!opened.ok()) return opened.status();
    store = *opened;
    opened = WithCache(store, RowPart::Of(folder.schema.tables[table], shard.columns),
                       shard.cache_bytes, options.memory_limit);
    if (!opened.ok()) return opened.status();
    placement.store = *opened;
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<std::vector<Placement>>> OpenPlacement(const ModelFolder& folder,
                                                                  const ModelPlacement& chosen,
                                                                  const EngineOptions& options) {
  std::vector<std::vector<Placement>> tables(chosen.tables.size());
  for (size_t t = 0; t < tables.size(); ++t) {
    if (auto status = OpenTable(folder, t, chosen.tables[t], options, tables[t]); !status.ok())
      return At(status, "table ", Quote(folder.schema.tables[t].name));
  }
  return tables;
}

absl::Status PlaceModel(const ModelFolder& folder, EngineOptions& options) {
  Capacity capacity{.ram = UsableMemory()};
  capacity.caches = DefaultCacheBytes(capacity.ram);
  for (const std::shared_ptr<Executor>& gpu : options.gpus) {
    const absl::StatusOr<size_t> free = gpu->FreeBytes();
    if (!free.ok()) return free.status();
    capacity.gpus.push_back(*free);
  }
  const absl::StatusOr<ModelPlacement> chosen = ChoosePlacement(folder, capacity);
  if (!chosen.ok()) return chosen.status();
  if (!chosen->fits()) return absl::ResourceExhaustedError(chosen->Explain());
  auto opened = OpenPlacement(folder, *chosen, options);
  if (!opened.ok()) return opened.status();
  options.placements = *std::move(opened);
  if (chosen->catalog && !options.item_cache_bytes)
    options.item_cache_bytes = chosen->catalog->shards[0].cache_bytes;
  return absl::OkStatus();
}

}  // namespace sparch
