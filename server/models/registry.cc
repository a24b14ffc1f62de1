#include "server/models/registry.h"

#include "base/status.h"
#include "server/models/follower.h"
#include "sparse_arch/plan/schema.h"
#include "sparse_arch/tables/table.h"

namespace sparch::server {
namespace {

// A list in an error message stops growing at this length.
constexpr size_t kMaxListBytes = 200;

void AddToList(std::string& list, const std::string& item) {
  if (list.size() < kMaxListBytes) list += Cat(list.empty() ? "" : ", ", item);
}

void Describe(const ServedModel& model, v1::VersionStatus& out) {
  const Engine& engine = *model.engine;
  out.set_fingerprint(engine.schema().fingerprint);
  out.set_table_bytes(engine.table_bytes());
  if (model.follower != nullptr) *out.mutable_updates() = model.follower->status();
  if (model.catalog) {
    const Engine::CatalogState state = engine.catalog();
    v1::CatalogStatus& catalog = *out.mutable_catalog();
    catalog.set_items(state.items);
    catalog.set_record_bytes(model.catalog->shards[0].weight_bytes);
    catalog.set_index_bytes(model.catalog->id_map_bytes);
    catalog.set_cache_bytes(model.catalog->shards[0].cache_bytes);
    catalog.set_cached_items(state.cached_items);
    catalog.set_cache_capacity(state.cache_capacity);
    const Usage usage = model.metrics->usage();
    catalog.set_cache_hits(usage.item_hits);
    catalog.set_cache_misses(usage.item_misses);
  }
  for (size_t t = 0; t < model.tables.size(); ++t) {
    for (size_t s = 0; s < model.tables[t].shards.size(); ++s) {
      const ShardPlacement& placement = model.tables[t].shards[s];
      v1::ShardStatus& shard = *out.add_shards();
      shard.set_table(engine.schema().tables[t].name);
      shard.set_begin(placement.columns.begin);
      shard.set_end(placement.columns.end);
      shard.set_device(placement.home.name());
      shard.set_weight_bytes(placement.weight_bytes);
      shard.set_id_map_bytes(s == 0 ? model.tables[t].id_map_bytes : 0);
      shard.set_cache_bytes(placement.cache_bytes);
      shard.set_index_bytes(placement.index_bytes);
      if (!placement.home.is_store()) continue;
      const RowStore::Counts counts = engine.shards(t)[s].store->counts();
      shard.set_cache_hits(counts.hits);
      shard.set_cache_misses(counts.misses);
    }
  }
}

}  // namespace

absl::StatusOr<ModelHandle> Registry::Find(std::string_view name, int64_t version) const {
  const MutexLock lock(mutex_);
  if (const auto found = models_.find(name); found != models_.end()) {
    for (const auto& [number, entry] : found->second) {
      if (entry.model != nullptr && (version == 0 || version == number)) return entry.model;
    }
  }
  return ExplainMissing(name, version);
}

absl::Status Registry::ExplainMissing(std::string_view name, int64_t version) const {
  const auto found = models_.find(name);
  std::string others;
  if (found == models_.end()) {
    if (!started_) return StillStarting();
    for (const auto& [other, versions] : models_) AddToList(others, Quote(other));
    return absl::NotFoundError(
        Cat("unknown model ", Quote(name), "; this server has ", others.empty() ? "none" : others));
  }
  for (const auto& [number, entry] : found->second) {
    if (entry.model != nullptr) AddToList(others, Cat(number));
    if (version != 0 && version != number) continue;
    const std::string what = Cat("version ", number, " of model ", Quote(name));
    if (entry.state == v1::VersionStatus::WAITING || entry.state == v1::VersionStatus::LOADING)
      return absl::UnavailableError(Cat(what, " is still loading"));
    if (started_) return absl::NotFoundError(Cat(what, " is not loaded: ", entry.reason));
  }
  if (!started_) return StillStarting();
  return absl::NotFoundError(Cat("model ", Quote(name), " has no version ", version,
                                 others.empty() ? "" : ", only ", others));
}

std::vector<ModelHandle> Registry::List() const {
  const MutexLock lock(mutex_);
  std::vector<ModelHandle> models;
  for (const auto& [name, versions] : models_) {
    for (const auto& [number, entry] : versions) {
      if (entry.model != nullptr) models.push_back(entry.model);
    }
  }
  return models;
}

v1::ServerStatus Registry::GetStatus() const {
  v1::ServerStatus status;
  status.set_ready(ready_);
  // The entries are copied, so that requests do not wait while thousands of tables are described.
  decltype(models_) models;
  {
    const MutexLock lock(mutex_);
    models = models_;
  }
  status.set_memory_bytes(memory_used_);
  status.set_memory_budget_bytes(memory_budget_);
  for (const auto& [name, versions] : models) {
    bool newest = true;
    for (const auto& [number, entry] : versions) {
      v1::VersionStatus& out = *status.add_versions();
      out.set_model(name);
      out.set_version(number);
      out.set_state(entry.state);
      out.set_reason(Escape(entry.reason));
      if (entry.model == nullptr) continue;
      out.set_is_default(std::exchange(newest, false));
      Describe(*entry.model, out);
    }
  }
  return status;
}

absl::Status Registry::StillStarting() {
  return absl::UnavailableError("the server is still loading its models");
}

void Registry::SetVersions(const std::string& name, Versions versions) {
  const MutexLock lock(mutex_);
  models_[name].swap(versions);
  if (models_[name].empty()) models_.erase(name);
}

}  // namespace sparch::server
