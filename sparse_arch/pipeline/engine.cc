#include "sparch/engine.h"

#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"
#include "sparse_arch/model/build_model.h"
#include "sparse_arch/model/staged_update.h"
#include "sparse_arch/pipeline/pipeline.h"
#include "sparse_arch/plan/describe.h"

namespace sparch {
namespace {

// Lets a caller that blocks for a request also run the request's remaining stages, so that they do
// not hold up the thread of a store or a GPU.
class BlockingCall {
 public:
  void Post(std::function<void()> task) {
    const MutexLock lock(mutex_);
    task_ = std::move(task);
    changed_.notify_one();
  }

  void Complete(absl::Status status) {
    const MutexLock lock(mutex_);
    status_ = std::move(status);
    changed_.notify_one();
  }

  absl::Status RunUntilComplete() {
    MutexLock lock(mutex_);
    while (!status_) {
      if (task_) {
        lock.Without(std::exchange(task_, nullptr));
      } else {
        lock.Wait(changed_);
      }
    }
    return *status_;
  }

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::function<void()> task_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

struct Engine::State {
  v1::GoldenRequests golden;
  Model model;
  // This comes last, so that its destructor waits for requests while the model still exists.
  ObjectPool<Pipeline> pipelines;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const std::string& folder,
                                                     const EngineOptions& options) {
  const absl::StatusOr<ModelFolder> opened = ModelFolder::Open(folder, ModelFolder::kServing);
  return opened.ok() ? Load(*opened, options) : opened.status();
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const ModelFolder& folder,
                                                     const EngineOptions& options) {
  auto state = std::make_unique<State>();
  if (auto status = BuildModel(folder, options, state->model); !status.ok()) return status;
  state->golden = folder.golden;
  return std::unique_ptr<Engine>(new Engine(std::move(state)));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}

Engine::~Engine() = default;

void Engine::Run(const Request& request, const Context& context, OutputAllocator& allocator,
                 Result& result, Done done) const {
  const auto pipeline = CatchOutOfMemory([&]() -> absl::StatusOr<Pipeline*> {
    result.Reset(schema().features.size());
    return state_->pipelines.Take(state_->model, state_->pipelines);
  });
  if (!pipeline.ok()) return done(pipeline.status());
  (*pipeline)->Start(request, context, allocator, result, std::move(done));
}

absl::Status Engine::Run(const Request& request, OutputAllocator& allocator, Result& result,
                         const Context& context) const {
  BlockingCall call;
  Context own = context;
  if (!own.resume && !state_->model.options.defer)
    own.resume = [&call](std::function<void()> task) { call.Post(std::move(task)); };
  Run(request, own, allocator, result,
      [&call](absl::Status status) { call.Complete(std::move(status)); });
  return call.RunUntilComplete();
}

v1::ModelMetadata Engine::metadata() const { return Describe(schema()); }

size_t Engine::table_bytes() const {
  size_t bytes = 0;
  for (const Model::PlacedTable& table : state_->model.tables) {
    for (const Shard& shard : table.shards) bytes += shard.resident.bytes;
  }
  return bytes;
}

bool Engine::has_stores() const { return state_->model.has_stores; }

const Schema& Engine::schema() const { return state_->model.schema; }

const v1::GoldenRequests& Engine::golden() const { return state_->golden; }

std::span<const Shard> Engine::shards(size_t table) const {
  return state_->model.tables[table].shards;
}

absl::Status Engine::Apply(const Update& update, int64_t sequence) {
  if (!state_->model.is_mutable) return Invalid("the model has no mutable table");
  absl::StatusOr<StagedUpdate> staged = StagedUpdate::Stage(update, state_->model);
  return staged.ok() ? staged->ApplyBetweenRequests(sequence) : staged.status();
}

}  // namespace sparch
