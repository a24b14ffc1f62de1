#include "server/models/table_cache.h"

namespace sparch::server {

TableCache::Ref TableCache::Add(const TableInfo& info, const ShardPlacement& shard, Table table) {
  const auto position = entries_.emplace(MakeKey(info, table.checksum), Ref());
  const size_t ram = shard.home.kind == Home::kRam ? table.bytes : 0;
  ram_bytes_ += ram;
  const auto remove = [this, position, ram](const Entry* entry) {
    delete entry;
    entries_.erase(position);
    ram_bytes_ -= ram;
  };
  Ref added(new Entry{std::move(table), shard.columns, shard.home}, remove);
  position->second = added;
  return added;
}

TableCache::Ref TableCache::Find(const TableInfo& info, const std::string& checksum,
                                 const ShardPlacement* shard,
                                 const std::set<const Entry*>& except) const {
  if (info.is_mutable) return nullptr;
  // "~" sorts after every checksum.
  const auto end = entries_.upper_bound(MakeKey(info, checksum.empty() ? "~" : checksum));
  for (auto each = entries_.lower_bound(MakeKey(info, checksum)); each != end; ++each) {
    Ref entry = each->second.lock();
    if (except.contains(entry.get())) continue;
    if (shard == nullptr || (entry->columns == shard->columns && entry->home == shard->home))
      return entry;
  }
  return nullptr;
}

}  // namespace sparch::server
