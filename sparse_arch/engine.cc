#include "sparse_arch/engine.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "sparse_arch/batch/batch.h"
#include "sparse_arch/executors/cpu_executor.h"
#include "sparse_arch/files/model_folder.h"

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
  }
}

absl::Status LoadTables(std::span<const TableFile> files, Model& model) {
  std::vector<std::vector<TableInfo>> by_executor(model.executors.size());
  for (size_t t = 0; t < files.size(); ++t) {
    if (model.tables[t].store == nullptr)
      by_executor[model.tables[t].executor].push_back(files[t].info());
  }
  for (size_t e = 0; e < by_executor.size(); ++e) {
    if (auto status = model.executors[e]->CheckRoom(by_executor[e]); !status.ok()) return status;
  }
  for (size_t t = 0; t < files.size(); ++t) {
    Model::PlacedTable& table = model.tables[t];
    if (table.store != nullptr) continue;
    absl::StatusOr<Table> loaded = model.executors[table.executor]->Load(files[t]);
    if (!loaded.ok()) return At(loaded.status(), "table ", Quote(files[t].info().name));
    table.resident = *std::move(loaded);
  }
  return absl::OkStatus();
}

class Waiter {
 public:
  void Set(absl::Status status) {
    const MutexLock lock(mutex_);
    status_ = std::move(status);
    set_.notify_one();
  }

  absl::Status Wait() {
    MutexLock lock(mutex_);
    while (!status_) lock.Wait(set_);
    return *status_;
  }

 private:
  Mutex mutex_;
  std::condition_variable set_;
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

struct Engine::State {
  Model model;
  ObjectPool<Batch> batches;  // last, so that it waits for them while the model still stands
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const std::string& folder,
                                                     const EngineOptions& options) {
  absl::StatusOr<ModelFolder> opened = ModelFolder::Open(folder);
  if (!opened.ok()) return opened.status();
  auto state = std::make_unique<State>();
  Model& model = state->model;
  model.schema = std::move(opened->schema);
  model.limits = options.limits;
  if (auto status = model.default_plan.Compile(model.schema, {}, {}); !status.ok()) return status;

  PlaceTables(opened->tables, options, model);
  if (auto status = LoadTables(opened->tables, model); !status.ok()) return status;
  return std::unique_ptr<Engine>(new Engine(std::move(state)));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}

Engine::~Engine() = default;

const Schema& Engine::schema() const { return state_->model.schema; }

size_t Engine::table_bytes() const {
  size_t bytes = 0;
  for (const Model::PlacedTable& table : state_->model.tables) bytes += table.resident.bytes;
  return bytes;
}

void Engine::Run(const Request& request, const Context& context, OutputAllocator& allocator,
                 Result& result, Done done) const {
  state_->batches.Take(state_->model, state_->batches)
      ->Start(request, context, allocator, result, std::move(done));
}

absl::Status Engine::Run(const Request& request, OutputAllocator& allocator, Result& result,
                         const Context& context) const {
  Waiter waiter;
  Run(request, context, allocator, result,
      [&waiter](absl::Status status) { waiter.Set(std::move(status)); });
  return waiter.Wait();
}

}  // namespace sparch
