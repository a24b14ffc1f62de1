#include "sparse_arch/stores/open_store.h"

#include "base/status.h"
#include "sparse_arch/files/tensor_finder.h"
#include "sparse_arch/stores/file_store.h"
#include "sparse_arch/stores/redis_store.h"
#include "sparse_arch/stores/ssd_store.h"

namespace sparch {

absl::StatusOr<std::shared_ptr<RowStore>> OpenStore(const ModelFolder& folder, size_t table,
                                                    Home::Kind kind,
                                                    std::shared_ptr<MemoryLimit> limit) {
  const v1::StoreConfig& config = folder.config.tables(static_cast<int>(table)).store();
  if (kind == Home::kSsd ? config.folder().empty() : config.redis().empty()) {
    return absl::FailedPreconditionError(
        Cat("it is placed ", kind == Home::kSsd ? "on SSD" : "in Redis",
            ", but has not been imported; `sparch import` makes a folder that can be served"));
  }
  if (kind == Home::kRedis) return OpenRedisStore(config, std::move(limit));
  // Every RocksDB database has this file, so it shows that the database is inside the model folder.
  const absl::StatusOr<std::string> inside = PathInside(folder.path, config.folder() + "/CURRENT");
  if (!inside.ok()) return inside.status();
  return OpenSsdStore(Cat(folder.path, "/", config.folder()), config);
}

absl::StatusOr<std::shared_ptr<RowStore>> OpenRows(const ModelFolder& folder, size_t table) {
  const TableFile& file = folder.tables[table];
  if (file.has_rows()) return std::make_shared<FileStore>(file);
  const bool on_ssd = !folder.config.tables(static_cast<int>(table)).store().folder().empty();
  return OpenStore(folder, table, on_ssd ? Home::kSsd : Home::kRedis);
}

absl::StatusOr<std::vector<std::vector<Placement>>> OpenAllRows(const ModelFolder& folder) {
  std::vector<std::vector<Placement>> placements;
  for (size_t t = 0; t < folder.tables.size(); ++t) {
    const absl::StatusOr<std::shared_ptr<RowStore>> rows = OpenRows(folder, t);
    if (!rows.ok()) return At(rows.status(), "table ", Quote(folder.schema.tables[t].name));
    placements.push_back({{.store = *rows}});
  }
  return placements;
}

}  // namespace sparch
