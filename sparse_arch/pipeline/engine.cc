#include "sparch/engine.h"

#include <thread>

#include "base/status.h"
#include "sparse_arch/model/build_model.h"
#include "sparse_arch/model/read_gate.h"
#include "sparse_arch/model/staged_update.h"
#include "sparse_arch/pipeline/pipeline.h"
#include "sparse_arch/pipeline/scoring.h"

namespace sparch {

struct Engine::State {
  void Start(const Request& request, const Context& context, OutputAllocator& allocator,
             Result& result, Done done) {
    if (Scoring::IsNeeded(model.schema, request))
      return scorings.Take(model, batches, scorings)
          ->Start(request, context, allocator, result, std::move(done));
    batches.Take(model, batches)->Start(request, context, allocator, result, std::move(done));
  }

  v1::GoldenRequests golden;
  Model model;
  bool is_mutable = false;
  // It guards the model, and these two.
  ReadGate gate;
  int64_t sequence = 0;
  absl::Status half_applied;
  // Last, so that they wait for their runs while the model still stands.
  ObjectPool<Batch> batches;
  ObjectPool<Scoring> scorings;
  ObjectPool<GatedRun> gated_runs;
};

// A run of a mutable model, which is inside the gate from its first stage to its last.
class Engine::GatedRun {
 public:
  explicit GatedRun(State& state) : state_(state) {}

  void Start(const Request& request, const Context& context, OutputAllocator& allocator,
             Result& result, Done done) {
    request_ = request;
    context_ = context;
    allocator_ = &allocator;
    result_ = &result;
    done_ = std::move(done);
    if (state_.gate.Enter([this] { Run(); })) Run();
  }

 private:
  void Run() {
    if (!state_.half_applied.ok()) {
      result_->Reset(state_.model.schema.features.size());
      return Finish(state_.half_applied);
    }
    state_.Start(request_, context_, *allocator_, *result_,
                 [this](absl::Status status) { Finish(std::move(status)); });
  }

  void Finish(absl::Status status) {
    result_->sequence = state_.sequence;
    state_.gate.Leave();
    const Done done = std::exchange(done_, nullptr);
    state_.gated_runs.Return(this);
    done(std::move(status));
  }

  State& state_;
  Request request_;
  Context context_;
  OutputAllocator* allocator_ = nullptr;
  Result* result_ = nullptr;
  Done done_;
};

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const std::string& folder,
                                                     const EngineOptions& options) {
  absl::StatusOr<ModelFolder> opened = ModelFolder::Open(folder, ModelFolder::kServing);
  if (!opened.ok()) return opened.status();
  return Load(*opened, options);
}

absl::StatusOr<std::unique_ptr<Engine>> Engine::Load(const ModelFolder& folder,
                                                     const EngineOptions& options) {
  auto state = std::make_unique<State>();
  if (auto status = LoadModel(folder, options, state->model); !status.ok()) return status;
  state->golden = folder.golden;
  state->is_mutable = folder.schema.is_mutable();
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
  if (!state_->is_mutable)
    return state_->Start(request, context, allocator, result, std::move(done));
  state_->gated_runs.Take(*state_)->Start(request, context, allocator, result, std::move(done));
}

absl::Status Engine::Run(const Request& request, OutputAllocator& allocator, Result& result,
                         const Context& context) const {
  return Await([&](Done done) { Run(request, context, allocator, result, std::move(done)); });
}

absl::Status Engine::Apply(const Update& update, int64_t sequence) {
  if (!state_->is_mutable) return Invalid("the model has no mutable table");
  absl::StatusOr<StagedUpdate> staged = StagedUpdate::Stage(update, state_->model);
  if (!staged.ok()) return staged.status();
  std::optional<absl::Status> outcome;
  const auto change = [&] {
    outcome = staged->Apply();
    if (outcome->ok()) state_->sequence = sequence;
    state_->half_applied =
        outcome->ok() ? *outcome
                      : absl::UnavailableError(
                            Cat("update ", sequence, " is half applied: ", outcome->message()));
  };
  // A run that waits for a store may stay long. The others are then held up a fifth of the time at
  // most.
  for (std::chrono::milliseconds patience(25);; patience *= 2) {
    for (const ReadGate::Resume& resume : state_->gate.Write(patience, change))
      state_->model.defer ? state_->model.defer(resume) : resume();
    if (outcome) return *outcome;
    std::this_thread::sleep_for(4 * patience);
  }
}

}  // namespace sparch
