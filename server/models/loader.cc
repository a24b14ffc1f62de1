#include "server/models/loader.h"

#include <array>
#include <cmath>

#include "base/resources.h"
#include "base/status.h"
#include "server/log.h"
#include "server/models/follower.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/placement/place.h"

namespace sparch::server {
namespace {

// Runs one request with every feature. Golden requests are optional, and cover one key at a time.
void WarmUp(const Engine& engine, OutputAllocator& outputs) {
  std::array<std::vector<std::string_view>, 2> keys;
  for (const Feature& feature : engine.schema().features)
    keys.at(feature.request_only ? 0 : 1).push_back(feature.name);
  const std::vector<int32_t> lengths(engine.schema().features.size());
  const auto empty_bags = [&](std::span<const std::string_view> names) {
    return KeyedJagged{names, std::as_bytes(std::span(lengths).first(names.size()))};
  };
  const std::array bags = {empty_bags(keys[0]), empty_bags(keys[1])};
  std::vector<DenseTensor> dense;
  dense.reserve(engine.schema().dense.size());
  for (const DenseFeature& feature : engine.schema().dense)
    dense.push_back({feature.name, std::as_bytes(std::span(feature.defaults))});
  const int32_t candidates = 1;
  Request request{{&candidates, 1}, {&bags[0], 1}, {&bags[1], 1}};
  request.dense_features = dense;
  Result result;
  // A model may refuse empty bags, and a busy server may have no buffer.
  engine.Run(request, outputs, result).IgnoreError();
}

}  // namespace

absl::Status Loader::Prepare(std::span<const ServedModel* const> staying) {
  // The head is started now, so that a version with a bad one evicts nothing.
  absl::StatusOr<ModelFolder> folder = ModelFolder::Open(request_.folder, ModelFolder::kServing);
  if (!folder.ok()) return folder.status();
  folder_ = *std::move(folder);
  verified_.resize(folder_.tables.size());
  for (TableFile& file : folder_.tables) {
    file.set_reading({request_.threads, [this](size_t bytes) { return OnBlock(bytes); }});
    file_bytes_ += file.has_rows() ? file.info().bytes() : 0;
    checksums_.push_back(file.checksum());
  }
  // The first placement trusts the config, so a version that cannot fit is refused unread.
  const TableCache kept(staying);
  const TableCache all(owner_.models());
  absl::Status status = PlanTables(kept, all);
  // A table is shared only after its own file is verified, so that a new replica can load it too.
  for (size_t t = 0; t < checksums_.size() && status.ok(); ++t) {
    if (all.Find(Info(t), checksums_[t]) != nullptr) status = VerifyTable(t);
  }
  if (status.ok()) status = PlanTables(kept, all);
  for (size_t t = 0; t < checksums_.size() && status.ok(); ++t) {
    for (size_t s = 0; verified_[t] && s < placement_.tables[t].shards.size(); ++s) {
      const Table* table = all.Find(Info(t), checksums_[t], &placement_.tables[t].shards[s]);
      if (table != nullptr) shared_[{t, s}] = *table;
    }
  }
  return status;
}

absl::Status Loader::PlanTables(const TableCache& staying, const TableCache& all) {
  const size_t budget = request_.memory_budget;
  Capacity capacity{.ram = budget - std::min(budget, staying.host_bytes()),
                    .caches = DefaultCacheBytes(std::min<size_t>(budget, UsableMemory())),
                    .is_loaded = [&](size_t t, const ShardPlacement& shard) {
                      return staying.Find(Info(t), checksums_[t], &shard) != nullptr;
                    }};
  for (uint32_t gpu = 0; gpu < request_.engine.gpus.size(); ++gpu) {
    const absl::StatusOr<size_t> free = request_.engine.gpus[gpu]->FreeBytes();
    if (!free.ok()) return free.status();
    const Home home{Home::kGpu, gpu};
    capacity.gpus.push_back(*free + all.table_bytes(home) - staying.table_bytes(home));
  }
  absl::StatusOr<ModelPlacement> chosen = ChoosePlacement(folder_, capacity);
  if (!chosen.ok()) return chosen.status();
  placement_ = *std::move(chosen);
  if (placement_.fits()) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      Cat(DescribeNeed(placement_.ram_bytes, staying), "; ", placement_.Explain()));
}

absl::Status Loader::CheckRoom() const {
  const TableCache all(owner_.models());
  size_t bytes = OwnBytes();
  std::vector<std::vector<TableInfo>> by_gpu(request_.engine.gpus.size());
  for (size_t t = 0; t < checksums_.size(); ++t) {
    for (size_t s = 0; s < placement_.tables[t].shards.size(); ++s) {
      const ShardPlacement& shard = placement_.tables[t].shards[s];
      // A shared table counts against this version once the version that loaded it is gone.
      const bool shared = shared_.contains({t, s});
      if (shard.home.kind == Home::kRam &&
          (!shared || all.Find(Info(t), checksums_[t], &shard) == nullptr))
        bytes += shard.weight_bytes;
      if (shard.home.kind == Home::kGpu && !shared)
        by_gpu[*shard.home.gpu].push_back(Info(t).Slice(shard.columns));
    }
  }
  if (bytes + all.host_bytes() > request_.memory_budget)
    return absl::ResourceExhaustedError(DescribeNeed(bytes, all));
  absl::Status status;
  for (size_t gpu = 0; gpu < by_gpu.size(); ++gpu)
    status.Update(request_.engine.gpus[gpu]->CheckRoom(by_gpu[gpu]));
  return status;
}

absl::Status Loader::VerifyTables() {
  absl::Status status;
  for (size_t t = 0; t < verified_.size() && status.ok(); ++t) status = VerifyTable(t);
  return status;
}

absl::Status Loader::VerifyTable(size_t table) {
  if (verified_[table] || !folder_.tables[table].has_rows()) return absl::OkStatus();
  const absl::StatusOr<std::string> checksum = ReadChecksum(folder_.tables[table]);
  if (!checksum.ok()) return At(checksum.status(), "table ", Quote(Info(table).name));
  verified_[table] = true;
  checksums_[table] = *checksum;
  return absl::OkStatus();
}

absl::StatusOr<ServedModel> Loader::Load(Metrics& metrics, OutputAllocator& outputs) {
  LoadOptions options{.engine = request_.engine,
                      .name_folder_in_errors = false,
                      .follow_updates = true,
                      .stop = request_.stop};
  auto placements = OpenPlacement(folder_, placement_, options.engine);
  if (!placements.ok()) return placements.status();
  options.engine.placements = *std::move(placements);
  for (const auto& [position, table] : shared_)
    options.engine.placements[position.first][position.second].shared = &table;
  const size_t own_bytes = OwnBytes();
  absl::StatusOr<LoadedModel> loaded = LoadAndVerify(std::move(folder_), options);
  if (!loaded.ok()) return loaded.status();
  std::shared_ptr<Follower> follower;
  if (loaded->log != nullptr) {
    follower = std::make_shared<Follower>(label_, *loaded);
    if (auto status = follower->Poll(request_.stop); !status.ok()) return status;
    const v1::UpdateStatus updates = follower->status();
    if (!updates.blocked().empty() && updates.sequence() < request_.served_sequence) {
      return absl::FailedPreconditionError(Cat("it would go back from update ",
                                               request_.served_sequence, " to ", updates.sequence(),
                                               ": ", updates.reason()));
    }
  }
  WarmUp(*loaded->engine, outputs);
  ServedModel model{request_.name,
                    request_.version,
                    own_bytes,
                    metrics.AddModel(request_.name, loaded->engine->schema()),
                    std::move(loaded->engine),
                    placement_.tables,
                    std::move(follower)};
  LogLoaded(model);
  return model;
}

absl::Status Loader::OnBlock(size_t bytes) {
  if (request_.stop.stop_requested()) return absl::CancelledError("the server is stopping");
  const size_t read = read_bytes_ += bytes;
  const auto interval = (std::chrono::steady_clock::now() - start_) / std::chrono::seconds(2);
  if (interval > logged_interval_ && logged_interval_.exchange(interval) < interval) {
    Log(Level::kInfo, Cat("loading ", label_, ": read ", FormatBytes(read), "; its tables have ",
                          FormatBytes(file_bytes_)));
  }
  return absl::OkStatus();
}

size_t Loader::OwnBytes() const {
  size_t bytes = folder_.head_bytes;
  for (const TablePlacement& table : placement_.tables) {
    bytes += table.id_map_bytes;
    for (const ShardPlacement& shard : table.shards) bytes += shard.cache_bytes + shard.index_bytes;
  }
  return bytes;
}

std::string Loader::DescribeNeed(size_t bytes, const TableCache& others) const {
  return Cat("it needs ", FormatBytes(bytes), " of memory, and other versions hold ",
             FormatBytes(others.host_bytes()), " of the budget of ",
             FormatBytes(request_.memory_budget), " (--memory-budget)");
}

void Loader::LogLoaded(const ServedModel& model) const {
  std::map<Home, size_t> by_device;
  for (const TablePlacement& table : model.tables) {
    for (const ShardPlacement& shard : table.shards) by_device[shard.home] += shard.weight_bytes;
  }
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start_;
  std::string text = Cat("loaded ", label_, " in ", std::round(time.count() * 100) / 100,
                         " s: ", model.tables.size(), " tables (", shared_.size(), " shared), ");
  for (const auto& [home, size] : by_device)
    text += Cat(FormatBytes(size), " on ", home.name(), ", ");
  text += Cat(model.engine->golden().requests_size(), " golden requests passed");
  if (model.follower != nullptr)
    text += Cat(", ", model.follower->status().sequence(), " updates applied");
  Log(Level::kInfo, text);
}

}  // namespace sparch::server
