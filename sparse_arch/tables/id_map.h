#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch {

// Maps raw 64-bit ids to a table's rows. Const methods are thread-safe.
class IdMap {
 public:
  // Returns the memory that a map of this many ids takes.
  static size_t Bytes(size_t ids);

  static absl::Status CheckRows(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                int64_t table_rows);

  // Maps ids[i] to rows[i], which must be below `table_rows`. Only INT64_MAX may repeat, because
  // TorchRec marks empty slots with it. As in TorchRec, its first entry is used.
  static absl::StatusOr<IdMap> Build(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                     int64_t table_rows);

  std::optional<int64_t> Find(int64_t id) const {
    const auto entry = rows_.find(id);
    return entry == rows_.end() ? std::nullopt : std::optional(entry->second);
  }

  void Prefetch(int64_t id) const { rows_.prefetch(id); }

  void Admit(int64_t id, int64_t row) { rows_[id] = row; }
  void Evict(int64_t id) { rows_.erase(id); }
  // These two let an update grow the map in a copy, so that requests never wait for a rehash.
  bool HasRoomFor(size_t more) const;
  IdMap WithRoomFor(size_t more) const;

  // Returns (id, row) pairs in order of id.
  std::vector<std::pair<int64_t, int64_t>> Sorted() const;

 private:
  absl::flat_hash_map<int64_t, int64_t> rows_;
};

// Returns the row of `id`, or nullopt if it is out of range. `map` is null if the table has no id
// map. If the table's store is keyed by id, this returns the id itself for the store to look up.
inline std::optional<int64_t> FindRow(int64_t id, const TableInfo& table, const IdMap* map) {
  if (map != nullptr) return map->Find(id);
  if (table.keyed_by_id) return id;
  return id >= 0 && id < table.rows ? std::optional(id) : std::nullopt;
}

}  // namespace sparch
