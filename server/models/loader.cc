#include "server/models/loader.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>

#include "base/status.h"
#include "server/log.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/tables/id_map.h"

namespace sparch::server {
namespace {

using Clock = std::chrono::steady_clock;
using Models = std::vector<const ServedModel*>;

constexpr std::chrono::seconds kProgressInterval(2);

// Adds up memory, counting each table once.
class Tally {
 public:
  void Add(const Table& table) {
    if (seen_.insert(table.memory.get()).second) table_bytes_ += table.bytes;
  }

  void Add(const ServedModel& model) {
    own_bytes_ += model.own_bytes;
    for (size_t t = 0; t < model.engine->schema().tables.size(); ++t) Add(model.engine->table(t));
  }

  size_t table_bytes() const { return table_bytes_; }
  size_t host_bytes(bool with_tables) const {
    return own_bytes_ + (with_tables ? table_bytes_ : 0);
  }

 private:
  std::set<const std::byte*> seen_;
  size_t table_bytes_ = 0;
  size_t own_bytes_ = 0;
};

auto ShapeOf(const TableInfo& table) {
  return std::tuple(table.format, table.rows, table.dim, table.stride);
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
        shared_(folder_.tables.size()),
        verified_(folder_.tables.size()) {
    for (TableFile& file : folder_.tables) {
      file.set_reading({order.threads, [this](size_t bytes) { return OnBlock(bytes); }});
      file_bytes_ += file.info().bytes();
    }
    own_bytes_ = folder_.head_bytes;
    for (const auto& map : folder_.id_maps) {
      if (map) own_bytes_ += static_cast<size_t>(map->ids.info().rows) * IdMap::kMostBytesPerId;
    }
  }

  absl::StatusOr<std::unique_ptr<ServedModel>> Run() {
    absl::Status status = FindShared();
    if (status.ok()) status = MakeRoom();
    if (!status.ok()) return status;

    EngineOptions options = options_.engine;
    options.place = [this](const TableFile& file) {
      const std::optional<Table>& table =
          shared_[static_cast<size_t>(&file - folder_.tables.data())];
      return Placement{.shared = table ? &*table : nullptr};
    };
    absl::StatusOr<std::unique_ptr<Engine>> engine = Engine::Load(folder_, options);
    if (!engine.ok()) return engine.status();
    const absl::StatusOr<std::vector<KeyError>> errors = ReplayGolden(**engine);
    status = errors.ok() ? CheckKeyErrors(*errors) : errors.status();
    if (!status.ok()) return status;
    WarmUp(**engine, loader_.outputs_);

    const std::chrono::duration<double> time = Clock::now() - start_;
    Log(Level::kInfo, Cat("loaded model ", Quote(order_.name), " version ", order_.version, " in ",
                          std::round(time.count() * 100) / 100, " s: ", folder_.tables.size(),
                          " tables (", folder_.tables.size() - Unshared().size(), " shared), ",
                          FormatBytes((*engine)->table_bytes()), ", ",
                          folder_.golden.requests_size(), " golden requests passed"));
    return std::make_unique<ServedModel>(
        ServedModel{order_.name, order_.version, own_bytes_,
                    loader_.metrics_.AddModel(order_.name, folder_.schema), *std::move(engine)});
  }

 private:
  // A table is shared only if its own file is read and found the same, so that a version which
  // loads here also loads on a server that has just started.
  absl::Status FindShared() {
    std::map<decltype(ShapeOf({})), std::map<std::string, const Table*>> loaded;
    for (const auto& model : loader_.models_) {
      const std::vector<TableInfo>& tables = model->engine->schema().tables;
      for (size_t t = 0; t < tables.size(); ++t) {
        const Table& table = model->engine->table(t);
        loaded[ShapeOf(tables[t])][table.checksum] = &table;
      }
    }
    std::vector<size_t> likely;
    size_t surely_new = 0;
    for (size_t t = 0; t < folder_.tables.size(); ++t) {
      const TableFile& file = folder_.tables[t];
      const auto& alike = loaded[ShapeOf(file.info())];
      if (file.checksum().empty() ? !alike.empty() : alike.contains(file.checksum())) {
        likely.push_back(t);
      } else {
        surely_new += file.info().bytes();
      }
    }
    absl::Status status = CheckBudget(Staying(), surely_new);
    for (size_t i = 0; i < likely.size() && status.ok(); ++i) {
      const size_t t = likely[i];
      const absl::StatusOr<std::string> checksum = Verify(t);
      const auto& alike = loaded[ShapeOf(folder_.tables[t].info())];
      if (checksum.ok() && alike.contains(*checksum)) shared_[t] = *alike.at(*checksum);
      status = checksum.status();
    }
    return status;
  }

  absl::Status MakeRoom() {
    const std::vector<TableInfo> tables = Unshared();
    size_t bytes = 0;
    for (const TableInfo& table : tables) bytes += table.bytes();
    if (auto status = CheckBudget(Staying(), bytes); !status.ok()) return status;
    // What a device has room for is known only by asking it, after each version that goes.
    for (size_t evicted = 0;;) {
      loader_.FreeDropped();
      Models all;
      for (const auto& model : loader_.models_) all.push_back(model.get());
      absl::Status status = CheckBudget(all, bytes);
      if (status.ok()) status = options_.engine.executor->CheckRoom(tables);
      if (!absl::IsResourceExhausted(status)) return status;
      if (stop_.stop_requested()) return Stopped();
      if (all.size() > order_.held.size() - evicted) {
        loader_.WaitForDrop();
        continue;
      }
      if (evicted == order_.evictable.size()) return status;
      if (status = VerifyAll(); !status.ok()) return status;
      order_.evict(*order_.evictable[evicted++]);
    }
  }

  Models Staying() const {
    Models models = order_.held;
    for (const ServedModel* model : order_.evictable) std::erase(models, model);
    return models;
  }

  absl::Status CheckBudget(const Models& beside, size_t table_bytes) const {
    Tally tally;
    for (const ServedModel* model : beside) tally.Add(*model);
    const size_t others = tally.host_bytes(options_.tables_in_host_memory);
    for (const std::optional<Table>& table : shared_) {
      if (table) tally.Add(*table);
    }
    const size_t total = tally.host_bytes(options_.tables_in_host_memory) + own_bytes_ +
                         (options_.tables_in_host_memory ? table_bytes : 0);
    if (total <= options_.memory_budget) return absl::OkStatus();
    return absl::ResourceExhaustedError(
        Cat("it needs ", FormatBytes(total - others), " of memory, and other versions hold ",
            FormatBytes(others), " of the budget of ", FormatBytes(options_.memory_budget),
            " (--memory-budget)"));
  }

  std::vector<TableInfo> Unshared() const {
    std::vector<TableInfo> tables;
    for (size_t t = 0; t < shared_.size(); ++t) {
      if (!shared_[t]) tables.push_back(folder_.tables[t].info());
    }
    return tables;
  }

  absl::StatusOr<std::string> Verify(size_t table) {
    verified_[table] = true;
    const TableFile& file = folder_.tables[table];
    absl::StatusOr<std::string> checksum = ReadChecksum(file);
    return checksum.ok() ? checksum : At(checksum.status(), "table ", Quote(file.info().name));
  }

  absl::Status VerifyAll() {
    absl::Status status;
    for (size_t t = 0; t < verified_.size() && status.ok(); ++t) {
      if (!verified_[t]) status = Verify(t).status();
    }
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
  size_t file_bytes_ = 0;
  size_t own_bytes_ = 0;
  // These two are in the order of the tables.
  std::vector<std::optional<Table>> shared_;
  std::vector<bool> verified_;
  std::atomic<size_t> read_bytes_ = 0;
  std::atomic<int64_t> logged_interval_ = 0;
};

Loader::~Loader() {
  for (FreeDropped(); !models_.empty(); FreeDropped()) WaitForDrop();
}

absl::StatusOr<ModelHandle> Loader::Load(const Order& order, const std::stop_token& stop) {
  absl::StatusOr<ModelFolder> folder = ModelFolder::Open(order.folder);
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
  [[maybe_unused]] const bool from_malloc = std::ranges::any_of(dropped, &ServedModel::own_bytes);
  std::erase_if(models_,
                [&](const auto& model) { return std::ranges::count(dropped, model.get()) > 0; });
#ifdef __GLIBC__
  // Tables go straight back to the system, but id maps and heads would stay with malloc.
  if (from_malloc) malloc_trim(0);
#endif
}

void Loader::WaitForDrop() {
  MutexLock lock(mutex_);
  if (dropped_.empty()) lock.WaitFor(dropped_one_, std::chrono::milliseconds(100));
}

size_t Loader::used_bytes() const {
  Tally tally;
  for (const auto& model : models_) tally.Add(*model);
  return tally.host_bytes(options_.tables_in_host_memory);
}

size_t Loader::TableBytes(const std::string& name) const {
  Tally tally;
  for (const auto& model : models_) {
    if (model->name == name) tally.Add(*model);
  }
  return tally.table_bytes();
}

}  // namespace sparch::server
