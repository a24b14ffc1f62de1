#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <tuple>

#include "server/models/served_model.h"
#include "sparse_arch/tables/table.h"

namespace sparch::server {

// The memory that some versions hold, with each table counted once. It points into them.
class Holdings {
 public:
  explicit Holdings(std::span<const ServedModel* const> models);

  size_t table_bytes(const Home& home) const;
  // Of the budget.
  size_t host_bytes() const { return own_bytes_ + table_bytes({Home::kRam}); }

  // These two take an empty `checksum` for any. Mutable tables are never found.
  bool HasRows(const TableInfo& table, const std::string& checksum) const;
  const Table* Find(const TableInfo& table, const std::string& checksum,
                    const ShardPlan& shard) const;

 private:
  using Shape = std::tuple<RowFormat, int64_t, uint32_t, size_t, size_t>;
  struct Held {
    const Table* table;
    const ShardPlan* shard;
  };

  static Shape ShapeOf(const TableInfo& table);
  auto Alike(const TableInfo& table, const std::string& checksum) const;

  std::multimap<std::pair<Shape, std::string>, Held> tables_;
  std::map<Home, size_t> table_bytes_;
  size_t own_bytes_ = 0;
};

}  // namespace sparch::server
