#include "sparse_arch/engine.h"

#include <algorithm>
#include <optional>

#include "base/status.h"
#include "sparse_arch/batch/batch.h"
#include "sparse_arch/executors/cpu_executor.h"
#include "sparse_arch/files/model_folder.h"

namespace sparch {
namespace {

absl::Status PlaceTable(const TableFile& file, const Placement& placement, Model& model) {
  Model::PlacedTable& table = model.tables.emplace_back();
  const auto known = std::ranges::find(model.executors, placement.executor);
  table.executor = static_cast<uint32_t>(known - model.executors.begin());
  if (known == model.executors.end()) model.executors.push_back(placement.executor);
  table.store = placement.store;
  if (table.store != nullptr) return absl::OkStatus();

  absl::StatusOr<Table> loaded = placement.executor->Load(file);
  if (!loaded.ok()) return At(loaded.status(), "table ", Quote(file.info().name));
  table.resident = *std::move(loaded);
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

  const auto executor = options.executor != nullptr ? options.executor : MakeCpuExecutor();
  for (const TableFile& file : opened->tables) {
    Placement placement = options.place ? options.place(file) : Placement();
    if (placement.executor == nullptr) placement.executor = executor;
    if (auto status = PlaceTable(file, placement, model); !status.ok()) return status;
  }
  return std::unique_ptr<Engine>(new Engine(std::move(state)));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}

Engine::~Engine() = default;

const Schema& Engine::schema() const { return state_->model.schema; }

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
