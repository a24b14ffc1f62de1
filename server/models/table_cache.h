#pragma once

#include <map>
#include <span>
#include <tuple>

#include "server/models/served_model.h"
#include "sparse_arch/tables/table.h"

namespace sparch::server {

// The tables that some versions have loaded, each counted once. Those versions must outlive it.
class TableCache {
 public:
  explicit TableCache(std::span<const ServedModel* const> models);

  size_t table_bytes(const Home& home) const { return bytes_.contains(home) ? bytes_.at(home) : 0; }
  // Returns the bytes that count against --memory-budget.
  size_t host_bytes() const { return own_bytes_ + table_bytes({Home::kRam}); }

  // Returns an immutable table with this shape and checksum that is placed like `shard`, or null.
  // An empty `checksum` matches any rows, and a null `shard` matches any placement.
  const Table* Find(const TableInfo& info, const std::string& checksum,
                    const ShardPlacement* shard = nullptr) const;

 private:
  using Key = std::tuple<RowFormat, int64_t, uint32_t, size_t, size_t, std::string>;
  static Key MakeKey(const TableInfo& info, const std::string& checksum) {
    return {info.format, info.rows, info.dim, info.stride, info.state_offset, checksum};
  }

  std::multimap<Key, std::pair<const Table*, const ShardPlacement*>> tables_;
  std::map<Home, size_t> bytes_;
  size_t own_bytes_ = 0;
};

}  // namespace sparch::server
