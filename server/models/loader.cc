#include "server/models/loader.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>

#include "absl/strings/str_join.h"
#include "base/resources.h"
#include "base/status.h"
#include "server/log.h"
#include "server/models/follower.h"
#include "server/models/holdings.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/placement/place.h"

namespace sparch::server {
namespace {

using Clock = std::chrono::steady_clock;
using Models = std::vector<const ServedModel*>;

constexpr std::chrono::seconds kProgressInterval(2);

// Tables go straight back to the system, but id maps and heads would stay with malloc.
void ReturnFreedMemory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

// The caches and the request path, which golden requests reach only key by key, if there are any.
void WarmUp(const Engine& engine, OutputAllocator& outputs) {
  std::array<std::vector<std::string_view>, 2> keys;
  for (const Feature& feature : engine.schema().features)
    keys.at(feature.request_only ? 0 : 1).push_back(feature.name);
  const std::vector<int32_t> lengths(engine.schema().features.size());
  const auto side = [&](std::span<const std::string_view> names) {
    return KeyedJagged{names, std::as_bytes(std::span(lengths).first(names.size()))};
  };
  const std::array sides = {side(keys[0]), side(keys[1])};
  const int32_t candidates = 1;
  Result result;
  // A model may rightly refuse empty bags or need dense features, and a busy server may have no
  // buffer to spare. A head has had its own trial.
  engine.Run({{&candidates, 1}, {&sides[0], 1}, {&sides[1], 1}}, outputs, result).IgnoreError();
}

}  // namespace

// One call of Load.
class Loader::Attempt {
 public:
  Attempt(Loader& loader, const Order& order, ModelFolder folder, std::stop_token stop)
      : loader_(loader),
        options_(loader.options_),
        order_(order),
        folder_(std::move(folder)),
        stop_(std::move(stop)),
        verified_(folder_.tables.size()) {
    for (TableFile& file : folder_.tables) {
      file.set_reading({order.threads, [this](size_t bytes) { return OnBlock(bytes); }});
      file_bytes_ += file.has_rows() ? file.info().bytes() : 0;
      checksums_.push_back(file.checksum());
    }
  }

  absl::StatusOr<std::unique_ptr<ServedModel>> Run() {
    // First on the config's word, so that a version which cannot fit is refused unread.
    absl::Status status = MakePlan();
    if (status.ok()) status = VerifyThoseAlike();
    if (status.ok()) status = MakePlan();
    if (status.ok()) FindShared();
    if (status.ok()) status = MakeRoom();
    if (!status.ok()) return status;

    absl::StatusOr<std::unique_ptr<Engine>> engine = LoadEngine();
    if (!engine.ok()) return engine.status();
    const absl::StatusOr<std::vector<KeyError>> errors = ReplayGolden(**engine);
    status = errors.ok() ? CheckKeyErrors(*errors) : errors.status();
    if (!status.ok()) return status;
    absl::StatusOr<std::unique_ptr<Follower>> follower = Follow(**engine);
    if (!follower.ok()) return follower.status();
    WarmUp(**engine, loader_.outputs_);

    const std::chrono::duration<double> time = Clock::now() - start_;
    Log(Level::kInfo,
        Cat("loaded model ", Quote(order_.name), " version ", order_.version, " in ",
            std::round(time.count() * 100) / 100, " s: ", folder_.tables.size(), " tables (",
            shared_.size(), " shared), ", DescribeHomes(), ", ", folder_.golden.requests_size(),
            " golden requests passed",
            *follower != nullptr ? Cat(", ", (*follower)->status().sequence(), " updates applied")
                                 : ""));
    return std::make_unique<ServedModel>(
        ServedModel{order_.name, order_.version, OwnBytes(),
                    loader_.metrics_.AddModel(order_.name, folder_.schema), *std::move(engine),
                    std::move(plan_.tables), *std::move(follower)});
  }

 private:
  const TableInfo& Info(size_t table) const { return folder_.schema.tables[table]; }

  // For the room that there would be once all that may go has gone.
  absl::Status MakePlan() {
    Models models = order_.held;
    for (const ServedModel* model : order_.evictable) std::erase(models, model);
    const Holdings staying(models);
    const Holdings all(loader_.All());
    const size_t budget = options_.memory_budget;
    Capacity capacity{.ram = budget - std::min(budget, staying.host_bytes()),
                      .caches = UsualCacheBytes(std::min<size_t>(budget, UsableMemory())),
                      .is_loaded = [&](size_t t, const ShardPlan& shard) {
                        return staying.Find(Info(t), checksums_[t], shard) != nullptr;
                      }};
    for (uint32_t gpu = 0; gpu < options_.engine.gpus.size(); ++gpu) {
      const absl::StatusOr<size_t> free = options_.engine.gpus[gpu]->FreeBytes();
      if (!free.ok()) return free.status();
      const Home home{Home::kGpu, gpu};
      capacity.gpus.push_back(*free + all.table_bytes(home) - staying.table_bytes(home));
    }
    absl::StatusOr<MemoryPlan> plan = PlanMemory(folder_, capacity);
    if (!plan.ok()) return plan.status();
    plan_ = *std::move(plan);
    if (plan_.fits()) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        Cat(Needs(plan_.ram_bytes, staying), "; ", plan_.Explain()));
  }

  std::string Needs(size_t bytes, const Holdings& others) const {
    return Cat("it needs ", FormatBytes(bytes), " of memory, and other versions hold ",
               FormatBytes(others.host_bytes()), " of the budget of ",
               FormatBytes(options_.memory_budget), " (--memory-budget)");
  }

  // A table is shared only if its own file is read and found the same, so that a version which
  // loads here also loads on a server that has just started.
  absl::Status VerifyThoseAlike() {
    const Holdings all(loader_.All());
    absl::Status status;
    for (size_t t = 0; t < checksums_.size() && status.ok(); ++t) {
      if (all.HasRows(Info(t), checksums_[t])) status = Verify(t);
    }
    return status;
  }

  void FindShared() {
    const Holdings all(loader_.All());
    for (size_t t = 0; t < checksums_.size(); ++t) {
      for (const ShardPlan& shard : plan_.tables[t].shards) {
        const Table* table = verified_[t] ? all.Find(Info(t), checksums_[t], shard) : nullptr;
        if (table != nullptr) shared_.emplace(&shard, *table);
      }
    }
  }

  absl::Status MakeRoom() {
    for (size_t evicted = 0;;) {
      loader_.FreeDropped();
      absl::Status status = CheckRoomNow();
      if (!absl::IsResourceExhausted(status)) return status;
      if (stop_.stop_requested()) return Stopped();
      if (loader_.models_.size() > order_.held.size() - evicted) {
        loader_.WaitForDrop();
        continue;
      }
      if (evicted == order_.evictable.size()) return status;
      if (status = VerifyAll(); !status.ok()) return status;
      order_.evict(*order_.evictable[evicted++]);
    }
  }

  absl::Status CheckRoomNow() const {
    const Holdings all(loader_.All());
    size_t bytes = OwnBytes();
    std::vector<std::vector<TableInfo>> by_gpu(options_.engine.gpus.size());
    for (size_t t = 0; t < checksums_.size(); ++t) {
      for (const ShardPlan& shard : plan_.tables[t].shards) {
        // A shared table whose version has gone is this one's alone now.
        const bool shared = shared_.contains(&shard);
        if (shard.home.kind == Home::kRam &&
            (!shared || all.Find(Info(t), checksums_[t], shard) == nullptr))
          bytes += shard.weight_bytes;
        if (shard.home.kind == Home::kGpu && !shared)
          by_gpu[*shard.home.gpu].push_back(Info(t).Slice(shard.columns));
      }
    }
    if (bytes + all.host_bytes() > options_.memory_budget)
      return absl::ResourceExhaustedError(Needs(bytes, all));
    absl::Status status;
    for (size_t gpu = 0; gpu < by_gpu.size(); ++gpu)
      status.Update(options_.engine.gpus[gpu]->CheckRoom(by_gpu[gpu]));
    return status;
  }

  size_t OwnBytes() const {
    size_t bytes = folder_.head_bytes;
    for (const TablePlan& table : plan_.tables) {
      bytes += table.id_map_bytes;
      for (const ShardPlan& shard : table.shards) bytes += shard.cache_bytes + shard.index_bytes;
    }
    return bytes;
  }

  absl::StatusOr<std::unique_ptr<Engine>> LoadEngine() const {
    EngineOptions options = options_.engine;
    auto placements = Place(folder_, plan_, options.gpus);
    if (!placements.ok()) return placements.status();
    options.placements = *std::move(placements);
    for (size_t t = 0; t < plan_.tables.size(); ++t) {
      for (size_t s = 0; s < plan_.tables[t].shards.size(); ++s) {
        const auto shared = shared_.find(&plan_.tables[t].shards[s]);
        if (shared != shared_.end()) options.placements[t][s].shared = &shared->second;
      }
    }
    return Engine::Load(folder_, options);
  }

  // Null if it has no mutable table.
  absl::StatusOr<std::unique_ptr<Follower>> Follow(Engine& engine) const {
    if (!folder_.schema.is_mutable()) {
      if (LastUpdate(folder_.path).value_or(0) == 0) return nullptr;
      return Invalid(
          "its folder has updates, but no table is mutable; serving it would leave them out");
    }
    auto follower = Follower::Create(Cat("model ", Quote(order_.name), " version ", order_.version),
                                     folder_, engine);
    absl::Status status = follower.ok() ? (*follower)->Poll(stop_) : follower.status();
    if (!status.ok()) return status;
    const v1::UpdateStatus updates = (*follower)->status();
    if (updates.blocked().empty() || updates.sequence() >= served_sequence_) return follower;
    return absl::FailedPreconditionError(Cat("it would go back from update ", served_sequence_,
                                             " to ", updates.sequence(), ": ", updates.reason()));
  }

  std::string DescribeHomes() const {
    std::map<Home, size_t> bytes;
    for (const TablePlan& table : plan_.tables) {
      for (const ShardPlan& shard : table.shards) bytes[shard.home] += shard.weight_bytes;
    }
    return absl::StrJoin(bytes, ", ", [](std::string* out, const auto& entry) {
      *out += Cat(FormatBytes(entry.second), " on ", entry.first.name());
    });
  }

  absl::Status Verify(size_t table) {
    if (verified_[table] || !folder_.tables[table].has_rows()) return absl::OkStatus();
    const absl::StatusOr<std::string> checksum = ReadChecksum(folder_.tables[table]);
    if (!checksum.ok()) return At(checksum.status(), "table ", Quote(Info(table).name));
    verified_[table] = true;
    checksums_[table] = *checksum;
    return absl::OkStatus();
  }

  absl::Status VerifyAll() {
    absl::Status status;
    for (size_t t = 0; t < verified_.size() && status.ok(); ++t) status = Verify(t);
    return status;
  }

  absl::Status OnBlock(size_t bytes) {
    if (stop_.stop_requested()) return Stopped();
    const size_t read = read_bytes_ += bytes;
    const auto interval = (Clock::now() - start_) / kProgressInterval;
    if (interval > logged_interval_ && logged_interval_.exchange(interval) < interval) {
      Log(Level::kInfo,
          Cat("loading model ", Quote(order_.name), " version ", order_.version, ": read ",
              FormatBytes(read), "; its tables have ", FormatBytes(file_bytes_)));
    }
    return absl::OkStatus();
  }

  static absl::Status Stopped() { return absl::CancelledError("the server is stopping"); }

  Loader& loader_;
  const Options& options_;
  const Order& order_;
  ModelFolder folder_;
  const std::stop_token stop_;
  const Clock::time_point start_ = Clock::now();
  // Of what it replaces, which may be evicted meanwhile.
  const int64_t served_sequence_ =
      order_.replaces != nullptr && order_.replaces->follower != nullptr
          ? order_.replaces->follower->status().sequence()
          : 0;
  size_t file_bytes_ = 0;
  MemoryPlan plan_;
  std::map<const ShardPlan*, Table> shared_;
  // These two are in the order of the tables. Until it is verified, a checksum is the config's.
  std::vector<std::string> checksums_;
  std::vector<bool> verified_;
  std::atomic<size_t> read_bytes_ = 0;
  std::atomic<int64_t> logged_interval_ = 0;
};

Loader::~Loader() {
  for (FreeDropped(); !models_.empty(); FreeDropped()) WaitForDrop();
}

absl::StatusOr<ModelHandle> Loader::Load(const Order& order, const std::stop_token& stop) {
  absl::StatusOr<ModelFolder> folder = ModelFolder::Open(order.folder, ModelFolder::kServing);
  if (!folder.ok()) return folder.status();
  auto model = Attempt(*this, order, *std::move(folder), stop).Run();
  if (!model.ok()) return model.status();

  return Adopt(*std::move(model));
}

ModelHandle Loader::Adopt(std::unique_ptr<ServedModel> model) {
  return {models_.emplace_back(std::move(model)).get(), [this](const ServedModel* dropped) {
            const MutexLock lock(mutex_);
            dropped_.push_back(dropped);
            dropped_one_.notify_one();
          }};
}

void Loader::FreeDropped() {
  Models dropped;
  {
    const MutexLock lock(mutex_);
    dropped.swap(dropped_);
  }
  const bool from_malloc = std::ranges::any_of(dropped, &ServedModel::own_bytes);
  std::erase_if(models_,
                [&](const auto& model) { return std::ranges::count(dropped, model.get()) > 0; });
  if (from_malloc) ReturnFreedMemory();
}

void Loader::WaitForDrop() {
  MutexLock lock(mutex_);
  if (dropped_.empty()) lock.WaitFor(dropped_one_, std::chrono::milliseconds(100));
}

std::vector<const ServedModel*> Loader::All() const {
  Models all;
  for (const auto& model : models_) all.push_back(model.get());
  return all;
}

size_t Loader::used_bytes() const { return Holdings(All()).host_bytes(); }

std::map<std::string, size_t> Loader::TableBytes(const std::string& name) const {
  Models versions = All();
  std::erase_if(versions, [&](const ServedModel* model) { return model->name != name; });
  const Holdings holdings(versions);
  std::vector<Home> homes = {{Home::kRam}};
  for (uint32_t gpu = 0; gpu < options_.engine.gpus.size(); ++gpu)
    homes.push_back({Home::kGpu, gpu});
  std::map<std::string, size_t> bytes;
  for (const Home& home : homes) bytes[home.name()] = holdings.table_bytes(home);
  return bytes;
}

}  // namespace sparch::server
