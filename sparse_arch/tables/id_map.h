#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "sparse_arch/tables/info.h"

namespace sparch {

// Raw 64-bit ids to a table's rows. Const methods are thread-safe.
class IdMap {
 public:
  // The memory of a map that is built from so many ids.
  static size_t Bytes(size_t ids);

  static absl::Status CheckRows(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                int64_t table_rows);

  // ids[i] has rows[i], which is below `table_rows`. Only the largest id may repeat, because
  // TorchRec marks empty slots with it; as there, its first entry counts.
  static absl::StatusOr<IdMap> Build(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                     int64_t table_rows);

  std::optional<int64_t> Find(int64_t id) const {
    const auto entry = rows_.find(id);
    return entry == rows_.end() ? std::nullopt : std::optional(entry->second);
  }

  void Prefetch(int64_t id) const { rows_.prefetch(id); }

  void Admit(int64_t id, int64_t row) { rows_[id] = row; }
  void Evict(int64_t id) { rows_.erase(id); }
  // Whether so many more ids fit without growing it; and a copy in which they do.
  bool HasRoomFor(size_t more) const;
  IdMap WithRoomFor(size_t more) const;

  // Ids, and their rows.
  std::vector<std::pair<int64_t, int64_t>> Sorted() const;

 private:
  absl::flat_hash_map<int64_t, int64_t> rows_;
};

// The id's own row, if it has one. `map` is null if the table has none. If its store is keyed by
// id, the id is left for that to find.
inline std::optional<int64_t> FindRow(int64_t id, const TableInfo& table, const IdMap* map) {
  if (map != nullptr) return map->Find(id);
  if (table.keyed_by_id) return id;
  return id >= 0 && id < table.rows ? std::optional(id) : std::nullopt;
}

}  // namespace sparch
