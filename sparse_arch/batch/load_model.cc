#include "sparse_arch/batch/load_model.h"

#include <algorithm>

#include "base/status.h"
#include "sparse_arch/executors/cpu_executor.h"

namespace sparch {
namespace {

void PlaceTables(std::span<const TableFile> files, const EngineOptions& options, Model& model) {
  const auto own = options.executor != nullptr ? options.executor : MakeCpuExecutor();
  for (const TableFile& file : files) {
    const Placement placement = options.place ? options.place(file) : Placement();
    const auto& executor = placement.executor != nullptr ? placement.executor : own;
    const auto index = static_cast<uint32_t>(std::ranges::find(model.executors, executor) -
                                             model.executors.begin());
    if (index == model.executors.size()) model.executors.push_back(executor);
    model.tables.push_back({.executor = index, .store = placement.store});
    if (placement.shared != nullptr) model.tables.back().resident = *placement.shared;
  }
}

absl::Status LoadTables(std::span<const TableFile> files, Model& model) {
  const auto to_read = [](const Model::PlacedTable& table) {
    return table.store == nullptr && table.resident.memory == nullptr;
  };
  std::vector<std::vector<TableInfo>> by_executor(model.executors.size());
  for (size_t t = 0; t < files.size(); ++t) {
    if (to_read(model.tables[t])) by_executor[model.tables[t].executor].push_back(files[t].info());
  }
  for (size_t e = 0; e < by_executor.size(); ++e) {
    if (auto status = model.executors[e]->CheckRoom(by_executor[e]); !status.ok()) return status;
  }
  for (size_t t = 0; t < files.size(); ++t) {
    Model::PlacedTable& table = model.tables[t];
    if (!to_read(table)) continue;
    absl::StatusOr<Table> loaded = model.executors[table.executor]->Load(files[t]);
    if (!loaded.ok()) return At(loaded.status(), "table ", Quote(files[t].info().name));
    table.resident = *std::move(loaded);
  }
  return absl::OkStatus();
}

absl::StatusOr<IdMap> LoadIdMap(const ModelFolder::IdMapFiles& files, int64_t table_rows) {
  const auto ids = ReadVector<int64_t>(files.ids);
  if (!ids.ok()) return ids.status();
  const auto rows = ReadVector<int64_t>(files.rows);
  if (!rows.ok()) return rows.status();
  return IdMap::Build(*ids, *rows, table_rows);
}

absl::Status LoadLookup(const ModelFolder& folder, const Lookup& lookup, Model& model) {
  Model::LookupData& data = model.lookups.emplace_back();
  if (!lookup.position_weights.empty()) {
    auto weights = ReadVector<float>(folder.position_weights.at(lookup.position_weights));
    if (!weights.ok()) return At(weights.status(), "position_weights");
    data.position_weights = *std::move(weights);
  }
  if (!lookup.default_id) return absl::OkStatus();
  const TableInfo& table = model.schema.tables[lookup.table];
  const std::optional<int64_t> row =
      FindRow(*lookup.default_id, table, model.tables[lookup.table].id_map.get());
  if (!row && !table.unknown_row && table.out_of_range != OutOfRange::kModulo) {
    return Invalid("default_id ", *lookup.default_id, " is not in the id map of table ",
                   Quote(table.name));
  }
  data.default_row = row.value_or(StandIn(*lookup.default_id, table));
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadModel(const ModelFolder& folder, const EngineOptions& options, Model& model) {
  model.schema = folder.schema;
  model.limits = options.limits;
  model.head = folder.head;
  model.defer = options.defer;
  if (auto status = model.default_plan.Compile(model.schema, {}, {}); !status.ok()) return status;
  PlaceTables(folder.tables, options, model);
  for (size_t t = 0; t < folder.tables.size(); ++t) {
    if (!folder.id_maps[t]) continue;
    const TableInfo& table = model.schema.tables[t];
    absl::StatusOr<IdMap> map = LoadIdMap(*folder.id_maps[t], table.rows);
    if (!map.ok()) return At(map.status(), "table ", Quote(table.name), ": id_map");
    model.tables[t].id_map = std::make_shared<IdMap>(*std::move(map));
  }
  for (const Lookup& lookup : model.schema.lookups) {
    if (auto status = LoadLookup(folder, lookup, model); !status.ok()) {
      return At(status, "feature ", Quote(model.schema.features[lookup.feature].name));
    }
  }
  return LoadTables(folder.tables, model);
}

}  // namespace sparch
