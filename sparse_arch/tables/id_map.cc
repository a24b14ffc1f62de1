#include "sparse_arch/tables/id_map.h"

#include <algorithm>
#include <bit>

#include "base/status.h"

namespace sparch {

size_t IdMap::Bytes(size_t ids) {
  // The hash table has 2^n - 1 slots of 17 bytes, and is at most 7/8 full.
  return std::bit_ceil(ids + ids / 7 + 1) * 17;
}

absl::Status IdMap::CheckRows(std::span<const int64_t> ids, std::span<const int64_t> rows,
                              int64_t table_rows) {
  if (ids.size() != rows.size())
    return Invalid("it has ", ids.size(), " ids but ", rows.size(), " rows");
  for (size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] < 0 || rows[i] >= table_rows) {
      return Invalid("id ", ids[i], " has row ", rows[i], ", but the table has ", table_rows,
                     " rows");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<IdMap> IdMap::Build(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                   int64_t table_rows) {
  if (auto status = CheckRows(ids, rows, table_rows); !status.ok()) return status;
  IdMap map;
  // This reserves room for TorchRec's empty slots too, as the planner does. Updates fill them.
  map.rows_.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!map.rows_.emplace(ids[i], rows[i]).second && ids[i] != INT64_MAX) {
      return Invalid("id ", ids[i], " is listed twice");
    }
  }
  return map;
}

// When more than 25/32 full, abseil grows a table instead of reusing the slots of evicted ids.
bool IdMap::HasRoomFor(size_t more) const {
  return more == 0 || (rows_.size() + more) * 32 <= rows_.capacity() * 25;
}

IdMap IdMap::WithRoomFor(size_t more) const {
  IdMap map;
  map.rows_.reserve((rows_.size() + more) * 5 / 4);
  map.rows_.insert(rows_.begin(), rows_.end());
  return map;
}

std::vector<std::pair<int64_t, int64_t>> IdMap::Sorted() const {
  std::vector<std::pair<int64_t, int64_t>> entries(rows_.begin(), rows_.end());
  std::ranges::sort(entries);
  return entries;
}

}  // namespace sparch
