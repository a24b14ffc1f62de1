#include "server/models/table_cache.h"

#include <set>

#include "sparse_arch/plan/schema.h"

namespace sparch::server {

TableCache::TableCache(std::span<const ServedModel* const> models) {
  std::set<const std::byte*> seen;
  for (const ServedModel* model : models) {
    own_bytes_ += model->own_bytes;
    for (size_t t = 0; t < model->tables.size(); ++t) {
      const TableInfo& info = model->engine->schema().tables[t];
      for (size_t s = 0; s < model->tables[t].shards.size(); ++s) {
        const ShardPlacement& shard = model->tables[t].shards[s];
        const Table& table = model->engine->shards(t)[s].resident;
        if (table.memory == nullptr || !seen.insert(table.memory.get()).second) continue;
        bytes_[shard.home] += table.bytes;
        if (!info.is_mutable) tables_.insert({MakeKey(info, table.checksum), {&table, &shard}});
      }
    }
  }
}

const Table* TableCache::Find(const TableInfo& info, const std::string& checksum,
                              const ShardPlacement* shard) const {
  if (info.is_mutable) return nullptr;
  // "~" sorts after every checksum.
  const auto end = tables_.upper_bound(MakeKey(info, checksum.empty() ? "~" : checksum));
  for (auto entry = tables_.lower_bound(MakeKey(info, checksum)); entry != end; ++entry) {
    const auto [table, placed] = entry->second;
    if (shard == nullptr || (placed->columns == shard->columns && placed->home == shard->home))
      return table;
  }
  return nullptr;
}

}  // namespace sparch::server
