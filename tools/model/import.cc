#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "sparse_arch/files/table_config.h"
#include "sparse_arch/stores/redis_store.h"
#include "sparse_arch/stores/ssd_store.h"
#include "sparse_arch/stores/store_import.h"
#include "tools/model/commands.h"
#include "tools/model/model_copy.h"
#include "tools/model/publish_folder.h"

namespace sparch::tools {
namespace {

namespace fs = std::filesystem;

struct TableImport {
  v1::TableConfig* table;  // This points into the new config.
  StoreImport import;
};

bool IsPlaced(const v1::TableConfig& table, Home::Kind kind) {
  return std::ranges::any_of(ConfiguredShards(table, 0), [kind](const ConfiguredShard& shard) {
    return shard.home.kind == kind;
  });
}

bool IsInStore(const v1::TableConfig& table) {
  return IsPlaced(table, Home::kSsd) || IsPlaced(table, Home::kRedis);
}

// Sets the placement of the tables that --table names.
absl::Status PlaceNamedTables(const ImportOptions& options, v1::ModelConfig& config) {
  for (const std::string& name : options.tables) {
    auto& tables = *config.mutable_tables();
    const auto table = std::find_if(tables.begin(), tables.end(),
                                    [&](const auto& each) { return each.name() == name; });
    if (table == tables.end()) return Invalid("unknown table ", Quote(name));
    if (table->has_store()) return Invalid("table ", Quote(name), " is imported already");
    if (table->mutable_())
      return Invalid("table ", Quote(name), " is mutable, so it must stay in RAM or on a GPU");
    if (!table->shards().empty() && IsInStore(*table)) continue;
    table->clear_shards();
    table->clear_gpu();
    table->set_placement(options.redis.empty() ? v1::SSD : v1::REDIS);
  }
  return absl::OkStatus();
}

absl::StatusOr<TableImport> PrepareImport(const ImportOptions& options, size_t index,
                                          ModelCopy& copy) {
  v1::TableConfig& table = *copy.config.mutable_tables(static_cast<int>(index));
  if (IsPlaced(table, Home::kRedis) && options.redis.empty())
    return Invalid("it is placed in Redis, so --redis must name the cluster");
  v1::StoreConfig& store = *table.mutable_store();
  // With these rules for unknown ids, the id map stays in RAM.
  const bool keeps_map = table.id_map().has_buckets() || table.id_map().drop_unknown();
  const bool by_id = table.has_id_map() && !keeps_map && !HasTensor(table);
  std::cerr << "table " << Quote(table.name()) << ": checking "
            << FormatBytes(copy.source.tables[index].info().bytes()) << '\n';
  absl::StatusOr<StoreImport> import = StoreImport::Prepare(copy.source, index, by_id);
  if (!import.ok()) return import.status();
  store = import->config();
  if (IsPlaced(table, Home::kSsd)) store.set_folder("ssd-" + store.version());
  if (IsPlaced(table, Home::kRedis)) {
    for (const absl::string_view node : absl::StrSplit(options.redis, ','))
      store.add_redis(std::string(absl::StripAsciiWhitespace(node)));
  }
  if (by_id) {
    table.mutable_id_map()->clear_ids();
    table.mutable_id_map()->clear_rows();
  }
  return TableImport{&table, *std::move(import)};
}

absl::Status FillStore(const TableImport& job,
                       const absl::StatusOr<std::unique_ptr<StoreWriter>>& writer,
                       const char* where) {
  using Clock = std::chrono::steady_clock;
  const bool terminal = isatty(STDERR_FILENO) == 1;
  const size_t total = job.import.size();
  Clock::time_point next;
  const auto progress = [&](size_t done) {
    if (done < total && Clock::now() < next) return;
    next = Clock::now() + std::chrono::milliseconds(terminal ? 200 : 5000);
    std::cerr << Cat("table ", Quote(job.table->name()), ": ", done, " of ", total, " rows ", where,
                     " (", done * 100 / total, "%)", terminal && done < total ? "\r" : "\n");
  };
  const absl::Status status =
      writer.ok() ? job.import.WriteTo(**writer, progress) : writer.status();
  return status.ok() ? status : At(status, "table ", Quote(job.table->name()));
}

absl::Status FillRedis(const std::vector<TableImport>& jobs) {
  absl::Status status;
  for (const TableImport& job : jobs) {
    if (status.ok() && !job.table->store().redis().empty())
      status = FillStore(job, MakeRedisWriter(job.table->store()), "in Redis");
  }
  return status;
}

absl::Status FillSsd(const std::vector<TableImport>& jobs, const fs::path& folder) {
  // Remove whatever an earlier attempt left, except for databases that are still needed.
  std::error_code error;
  for (const fs::path& left : std::vector<fs::path>(fs::directory_iterator(folder, error), {})) {
    const auto wants = [&](const TableImport& job) {
      return job.table->store().folder() == left.filename();
    };
    if (std::ranges::none_of(jobs, wants)) fs::remove_all(left, error);
  }
  for (const TableImport& job : jobs) {
    v1::StoreConfig& store = *job.table->mutable_store();
    if (store.folder().empty()) continue;
    const std::string path = folder / store.folder();
    if (auto status = FillStore(job, MakeSsdWriter(path, store), "on SSD"); !status.ok())
      return status;
    const absl::StatusOr<uint64_t> index = MeasureSsdIndex(path);
    if (!index.ok()) return index.status();
    store.set_index_bytes(*index);
  }
  return absl::OkStatus();
}

// Restores the rows that Redis has lost since an earlier import wrote the folder `path`.
absl::Status Refill(const std::string& path, const std::vector<TableImport>& jobs,
                    std::ostream& out) {
  const absl::StatusOr<ModelFolder> folder = ModelFolder::Open(path);
  if (!folder.ok()) return folder.status();
  for (const TableImport& job : jobs) {
    const auto same = [&](const v1::TableConfig& table) {
      return table.store().version() == job.table->store().version();
    };
    if (std::ranges::none_of(folder->config.tables(), same))
      return Invalid("table ", Quote(job.table->name()), " is not the one that ", Escape(path),
                     " was imported with");
  }
  absl::Status status = FillRedis(jobs);
  if (status.ok())
    out << "the cluster has all rows; " << Escape(path)
        << " is unchanged, and so is its list of nodes\n";
  return status;
}

}  // namespace

absl::Status Import(const ImportOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> source = OpenWithoutUpdates(options.source);
  if (!source.ok()) return source.status();
  ModelCopy copy{*source};
  if (auto status = PlaceNamedTables(options, copy.config); !status.ok()) return status;
  std::vector<TableImport> jobs;
  uint64_t bytes = 0;
  for (size_t t = 0; t < source->tables.size(); ++t) {
    const v1::TableConfig& table = copy.config.tables(static_cast<int>(t));
    if (table.has_store() || !IsInStore(table)) continue;
    absl::StatusOr<TableImport> job = PrepareImport(options, t, copy);
    if (!job.ok()) return At(job.status(), "table ", Quote(table.name()));
    if (!table.store().folder().empty())
      bytes += job->import.size() * (table.store().row_bytes() + 8);
    jobs.push_back(*std::move(job));
  }
  if (jobs.empty())
    return Invalid("no table is waiting to be put on SSD or in Redis; name one with --table");

  if (!options.redis.empty() && std::ranges::all_of(jobs, [](const TableImport& job) {
        return job.table->store().redis().empty();
      }))
    return Invalid("--redis is given, but the config places these tables on SSD");
  if (options.refill) return Refill(options.folder, jobs, out);
  const auto write = [&](const std::string& folder) {
    absl::Status status = FillSsd(jobs, folder);
    if (status.ok()) status = FillRedis(jobs);
    return status.ok() ? copy.Write(folder, /*renew_golden=*/false).status() : status;
  };
  if (auto status = PublishFolder(options.folder, bytes + copy.bytes(), write, /*resumable=*/true);
      !status.ok())
    return status;
  out << "wrote " << Escape(options.folder) << '\n';
  return absl::OkStatus();
}

}  // namespace sparch::tools
