#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "base/mutex.h"
#include "base/object_pool.h"
#include "sparch/context.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/model/model.h"
#include "sparse_arch/pipeline/gather.h"
#include "sparse_arch/pipeline/inputs.h"
#include "sparse_arch/pipeline/output_layout.h"

namespace sparch {

// Takes one request through the stages: check, resolve, gather, pool. Each stage starts the next
// when it completes, so with every table in RAM all run inside Start. A Batch keeps its memory
// from one request to the next.
class Batch {
 public:
  Batch(const Model& model, ObjectPool<Batch>& home) : model_(model), home_(home) {}

  // As Engine::Run. The batch returns itself to its pool just before it calls `done`.
  void Start(const Request& request, const Context& context, OutputAllocator& allocator,
             Result& result, Done done);

 private:
  using Stage = void (Batch::*)();

  absl::Status Prepare(const Request& request);
  absl::Status ResolveSteps();
  absl::Status PrepareGathers();
  void GatherRows();
  void GatherStandIns();
  void Pool();
  void AddTasks(size_t step);
  void SetDestinations(const Plan::Step& step, uint32_t first_column, PoolTask& task);
  void Publish();
  void Finish(absl::Status status);

  // A stage calls Fork, hands each of its parts a Branch, and calls Join. When all have ended
  // `next` runs, unless one failed.
  void Fork(Stage next);
  Done Branch();
  void Join(absl::Status status);

  const Model& model_;
  ObjectPool<Batch>& home_;

  Context context_;
  Limits limits_;
  OutputAllocator* allocator_ = nullptr;
  Result* result_ = nullptr;
  Done done_;
  DataType output_type_ = DataType::kFp32;

  Arena arena_;
  Plan own_plan_;
  const Plan* plan_ = nullptr;
  Inputs inputs_;
  OutputLayout layout_;
  std::vector<Bags> bags_;       // per step
  std::vector<Gather> gathers_;  // per table, if the model has stores
  Lease gathered_rows_;
  std::thread::id computing_thread_;
  std::vector<std::vector<PoolTask>> tasks_by_executor_;
  std::vector<Work> works_;

  Stage next_ = nullptr;
  std::atomic<int> branches_ = 0;
  Mutex mutex_;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sparch
