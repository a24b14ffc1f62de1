#pragma once

#include <map>
#include <memory>
#include <set>
#include <tuple>

#include "sparse_arch/placement/planner.h"
#include "sparse_arch/tables/table.h"

namespace sparch::server {

// Counts every table that is in memory once, and finds those that versions can share. It is not
// thread-safe, and its references must be released on its thread too.
class TableCache {
 public:
  struct Entry {
    Table table;
    Columns columns;
    Home home;
  };
  // An entry stays in the cache, which must outlive it, until its last reference is released.
  using Ref = std::shared_ptr<const Entry>;

  Ref Add(const TableInfo& info, const ShardPlacement& shard, Table table);

  // Returns an immutable table with this shape and checksum that is placed like `shard`, or null.
  // An empty `checksum` matches any rows, and a null `shard` matches any placement.
  Ref Find(const TableInfo& info, const std::string& checksum,
           const ShardPlacement* shard = nullptr, const std::set<const Entry*>& except = {}) const;

  static bool HaveSameShape(const TableInfo& a, const TableInfo& b) {
    return MakeKey(a, "") == MakeKey(b, "");
  }

  size_t ram_bytes() const { return ram_bytes_; }

 private:
  // The first part is true for a mutable table.
  using Key = std::tuple<bool, RowFormat, int64_t, uint32_t, size_t, size_t, std::string>;
  static Key MakeKey(const TableInfo& info, const std::string& checksum) {
    return {info.is_mutable, info.format,       info.rows, info.dim,
            info.stride,     info.state_offset, checksum};
  }

  std::multimap<Key, std::weak_ptr<const Entry>> entries_;
  size_t ram_bytes_ = 0;
};

}  // namespace sparch::server
