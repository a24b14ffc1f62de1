#include <algorithm>

#include "absl/strings/escaping.h"
#include "base/json.h"
#include "base/status.h"
#include "kernels/reference.h"
#include "sparse_arch/stores/open_store.h"
#include "sparse_arch/updates/overlay.h"
#include "sparse_arch/updates/update_log.h"
#include "tools/model/commands.h"

namespace sparch::tools {
namespace {

// Returns each id's row number or store key. The table's out_of_range rule does not apply here.
absl::StatusOr<std::vector<int64_t>> FindKeys(const ModelFolder& folder, size_t table,
                                              const Overlay::Table& changes,
                                              const std::vector<int64_t>& ids) {
  const TableInfo& info = folder.schema.tables[table];
  const absl::StatusOr<std::unique_ptr<IdMap>> map = folder.LoadIdMap(table);
  if (!map.ok()) return map.status();
  std::vector<int64_t> keys;
  for (const int64_t id : ids) {
    const std::optional<int64_t> key =
        changes.ids.contains(id) ? changes.ids.at(id) : FindRow(id, info, map->get());
    if (!key) return absl::NotFoundError(Cat("it has no id ", id));
    keys.push_back(*key);
  }
  return keys;
}

std::string RowAsJson(const TableView& row) {
  const int64_t first = 0;
  std::string text;
  for (const reference::Value value :
       reference::PoolBag(row, {&first, nullptr, nullptr, 1, 1}, 0, false)) {
    text += text.empty() ? "[" : ", ";
    AppendJsonFloat(static_cast<float>(value.exact), text);
  }
  return text + "]";
}

absl::Status PrintRows(const RowsOptions& options, const ModelFolder& folder, size_t table,
                       std::ostream& out) {
  const TableInfo& info = folder.schema.tables[table];
  Overlay overlay(folder.tables.size());
  if (info.is_mutable) {
    if (auto status = ReplayUpdates(folder, overlay).status(); !status.ok()) return status;
  }
  const Overlay::Table& changes = overlay.tables[table];
  const bool state = options.part == "state";
  TableView view{.dim = info.dim, .format = info.format};
  RowPart part = RowPart::Of(info, {0, info.dim});
  if (state) {
    if (info.state_offset == 0 && changes.state.empty())
      return Invalid("its rows have no optimizer state; export it with keep_optimizer_state");
    view = {.dim = static_cast<uint32_t>(*info.state_values())};
    part = RowPart::Bytes(info.state_offset, view.dim * sizeof(float));
  }
  const absl::StatusOr<std::vector<int64_t>> keys = FindKeys(folder, table, changes, options.ids);
  if (!keys.ok()) return keys.status();
  const absl::StatusOr<std::shared_ptr<RowStore>> store = OpenRows(folder, table);
  if (!store.ok()) return store.status();
  std::string row(part.size(), 0);
  auto* bytes = reinterpret_cast<std::byte*>(row.data());
  view.rows = bytes;
  for (size_t i = 0; i < keys->size(); ++i) {
    bool found = true;
    const int64_t key = (*keys)[i];
    std::ranges::fill(row, 0);
    if (!state || info.state_offset > 0) {
      absl::Status status =
          (*store)->FetchAndWait({{&key, 1}, part, bytes, info.keyed_by_id ? &found : nullptr});
      if (!status.ok()) return status;
    }
    std::ranges::copy(state ? std::as_bytes(changes.state.Find(key)) : changes.weights.Find(key),
                      bytes);
    if (!found) return absl::NotFoundError(Cat("it has no id ", options.ids[i]));
    out << R"({"id": )" << options.ids[i] << ", " << JsonString(options.part) << ": "
        << (options.hex ? JsonString(absl::BytesToHexString(row)) : RowAsJson(view)) << "}\n";
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ShowRows(const RowsOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> folder = ModelFolder::Open(options.folder);
  if (!folder.ok()) return folder.status();
  const std::vector<TableInfo>& tables = folder->schema.tables;
  const auto table = std::ranges::find(tables, options.table, &TableInfo::name);
  if (table == tables.end()) return Invalid("unknown table ", Quote(options.table));
  const absl::Status status =
      PrintRows(options, *folder, static_cast<size_t>(table - tables.begin()), out);
  return status.ok() ? status : At(status, "table ", Quote(options.table));
}

}  // namespace sparch::tools
