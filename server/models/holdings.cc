#include "server/models/holdings.h"

#include "sparse_arch/plan/schema.h"

namespace sparch::server {

Holdings::Holdings(std::span<const ServedModel* const> models) {
  std::set<const std::byte*> seen;
  for (const ServedModel* model : models) {
    own_bytes_ += model->own_bytes;
    for (size_t t = 0; t < model->tables.size(); ++t) {
      const TableInfo& info = model->engine->schema().tables[t];
      for (size_t s = 0; s < model->tables[t].shards.size(); ++s) {
        const ShardPlan& shard = model->tables[t].shards[s];
        const Table& table = model->engine->shards(t)[s].resident;
        if (table.memory == nullptr || !seen.insert(table.memory.get()).second) continue;
        table_bytes_[shard.home] += table.bytes;
        if (!info.is_mutable) tables_.insert({{ShapeOf(info), table.checksum}, {&table, &shard}});
      }
    }
  }
}

size_t Holdings::table_bytes(const Home& home) const {
  const auto found = table_bytes_.find(home);
  return found != table_bytes_.end() ? found->second : 0;
}

Holdings::Shape Holdings::ShapeOf(const TableInfo& table) {
  return {table.format, table.rows, table.dim, table.stride, table.state_offset};
}

auto Holdings::Alike(const TableInfo& table, const std::string& checksum) const {
  if (table.is_mutable) return std::pair(tables_.end(), tables_.end());
  // "~" sorts after every checksum.
  return std::pair(tables_.lower_bound({ShapeOf(table), checksum}),
                   tables_.upper_bound({ShapeOf(table), checksum.empty() ? "~" : checksum}));
}

bool Holdings::HasRows(const TableInfo& table, const std::string& checksum) const {
  const auto [begin, end] = Alike(table, checksum);
  return begin != end;
}

const Table* Holdings::Find(const TableInfo& table, const std::string& checksum,
                            const ShardPlan& shard) const {
  for (auto [entry, end] = Alike(table, checksum); entry != end; ++entry) {
    const Held& held = entry->second;
    if (held.shard->columns == shard.columns && held.shard->home == shard.home) return held.table;
  }
  return nullptr;
}

}  // namespace sparch::server
