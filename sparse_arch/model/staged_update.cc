#include "sparse_arch/model/staged_update.h"

#include <thread>

#include "base/status.h"
#include "sparse_arch/head/head.h"

namespace sparch {
namespace {

void ChangeIdMap(const TableUpdate& change, IdMap& map) {
  for (const int64_t id : change.evict_ids) map.Evict(id);
  for (size_t i = 0; i < change.admit_ids.size(); ++i)
    map.Admit(change.admit_ids[i], change.admit_rows[i]);
}

}  // namespace

absl::StatusOr<StagedUpdate> StagedUpdate::Stage(const Update& update, Model& model) {
  StagedUpdate staged(update, model);
  for (const TableUpdate& change : update.tables) {
    if (auto status = staged.StageRows(change); !status.ok()) return status;
    const IdMap* map = model.tables[change.table].id_map.get();
    std::unique_ptr<IdMap>& grown = staged.grown_.emplace_back();
    if (map == nullptr || map->HasRoomFor(change.admit_ids.size())) continue;
    grown = std::make_unique<IdMap>(map->WithRoomFor(change.admit_ids.size()));
    ChangeIdMap(change, *grown);
  }
  if (update.head == nullptr) return staged;
  staged.default_plan_ = std::make_unique<Plan>();
  absl::Status status =
      staged.default_plan_->CompileRequest(model.schema, Request(), update.head->embeddings);
  if (!status.ok()) return status;
  return staged;
}

absl::Status StagedUpdate::StageRows(const TableUpdate& change) {
  const TableInfo& info = model_->schema.tables[change.table];
  const size_t row_bytes = RowBytes(info.format, info.dim);
  for (const Shard& shard : model_->tables[change.table].shards) {
    if (shard.store != nullptr || change.rows.empty()) continue;
    TableView values{change.weights.data(), row_bytes, shard.columns.size(), info.format};
    if (shard.columns.begin > 0) {
      const RowPart part = RowPart::Of(info, shard.columns);
      std::vector<std::byte>& slice = slices_.emplace_back(change.rows.size() * part.size());
      for (size_t i = 0; i < change.rows.size(); ++i)
        part.Copy(&change.weights[i * row_bytes], &slice[i * part.size()]);
      values.rows = slice.data();
      values.stride = part.size();
    }
    auto write = model_->executors[shard.executor]->StageRows(shard.resident, change.rows, values);
    if (!write.ok()) return write.status();
    writes_.push_back(*std::move(write));
  }
  return absl::OkStatus();
}

absl::Status StagedUpdate::Apply() {
  for (const Executor::Write& write : writes_) {
    if (auto status = write(); !status.ok()) return status;
  }
  for (size_t i = 0; i < grown_.size(); ++i) {
    const TableUpdate& change = update_->tables[i];
    std::unique_ptr<IdMap>& map = model_->tables[change.table].id_map;
    if (map == nullptr) continue;
    if (grown_[i] != nullptr) {
      map.swap(grown_[i]);
    } else {
      ChangeIdMap(change, *map);
    }
  }
  for (size_t i = 0; i < model_->lookups.size(); ++i) {
    const Lookup& lookup = model_->schema.lookups[i];
    const IdMap* map = model_->tables[lookup.table].id_map.get();
    if (map == nullptr || !lookup.default_id) continue;
    model_->lookups[i].default_row =
        map->Find(*lookup.default_id)
            .value_or(FallbackRow(*lookup.default_id, model_->schema.tables[lookup.table]));
  }
  if (head_ != nullptr) {
    model_->head.swap(head_);
    model_->default_plan.swap(default_plan_);
  }
  return absl::OkStatus();
}

absl::Status StagedUpdate::ApplyBetweenRequests(int64_t sequence) {
  absl::Status status;
  const auto change = [&] {
    status = Apply();
    if (status.ok()) model_->sequence = sequence;
    model_->update_error = status.ok()
                               ? status
                               : absl::UnavailableError(Cat(
                                     "update ", sequence, " is half applied: ", status.message()));
  };
  // A request that waits for a store may stay inside for long. The gate then opens again for four
  // times as long as it was closed, so other requests are held up a fifth of the time at most.
  for (std::chrono::milliseconds timeout(25); !model_->gate.Write(timeout, change); timeout *= 2)
    std::this_thread::sleep_for(4 * timeout);
  return status;
}

}  // namespace sparch
