#include "sparse_arch/engine.h"

#include "sparse_arch/batch/batch.h"
#include "sparse_arch/batch/load_model.h"
#include "sparse_arch/head/scoring.h"

namespace sparch {

struct Engine::State {
  v1::GoldenRequests golden;
  Model model;
  // Last, so that they wait for their runs while the model still stands.
  ObjectPool<Batch> batches;
  ObjectPool<Scoring> scorings;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const std::string& folder,
                                                     const EngineOptions& options) {
  absl::StatusOr<ModelFolder> opened = ModelFolder::Open(folder);
  if (!opened.ok()) return opened.status();
  return Load(*opened, options);
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const ModelFolder& folder,
                                                     const EngineOptions& options) {
  auto state = std::make_unique<State>();
  if (auto status = LoadModel(folder, options, state->model); !status.ok()) return status;
  state->golden = folder.golden;
  return std::unique_ptr<Engine>(new Engine(std::move(state)));
}

Engine::Engine(std::unique_ptr<State> state) : state_(std::move(state)) {}

Engine::~Engine() = default;

const Schema& Engine::schema() const { return state_->model.schema; }

const v1::GoldenRequests& Engine::golden() const { return state_->golden; }

size_t Engine::table_bytes() const {
  size_t bytes = 0;
  for (const Model::PlacedTable& table : state_->model.tables) {
    for (const Shard& shard : table.shards) bytes += shard.resident.bytes;
  }
  return bytes;
}

std::span<const Shard> Engine::shards(size_t table) const {
  return state_->model.tables[table].shards;
}

bool Engine::has_stores() const { return state_->model.has_stores; }

void Engine::Run(const Request& request, const Context& context, OutputAllocator& allocator,
                 Result& result, Done done) const {
  if (Scoring::IsNeeded(state_->model.schema, request)) {
    return state_->scorings.Take(state_->model, state_->batches, state_->scorings)
        ->Start(request, context, allocator, result, std::move(done));
  }
  state_->batches.Take(state_->model, state_->batches)
      ->Start(request, context, allocator, result, std::move(done));
}

absl::Status Engine::Run(const Request& request, OutputAllocator& allocator, Result& result,
                         const Context& context) const {
  return Await([&](Done done) { Run(request, context, allocator, result, std::move(done)); });
}

}  // namespace sparch
