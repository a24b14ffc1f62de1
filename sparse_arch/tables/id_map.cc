#include "sparse_arch/tables/id_map.h"

#include <algorithm>

#include "base/status.h"

namespace sparch {

absl::StatusOr<IdMap> IdMap::Build(std::span<const int64_t> ids, std::span<const int64_t> rows,
                                   int64_t table_rows) {
  if (ids.size() != rows.size())
    return Invalid("it has ", ids.size(), " ids but ", rows.size(), " rows");
  IdMap map;
  map.rows_.reserve(ids.size() + 1 - static_cast<size_t>(std::ranges::count(ids, INT64_MAX)));
  for (size_t i = 0; i < ids.size(); ++i) {
    if (rows[i] < 0 || rows[i] >= table_rows) {
      return Invalid("id ", ids[i], " has row ", rows[i], ", but the table has ", table_rows,
                     " rows");
    }
    if (!map.rows_.emplace(ids[i], rows[i]).second && ids[i] != INT64_MAX) {
      return Invalid("id ", ids[i], " is listed twice");
    }
  }
  return map;
}

}  // namespace sparch
