#pragma once

#include <cstddef>

#include "base/object_pool.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {

// Takes one request at a time through the stages that it needs. They run on the calling thread
// until one has to wait for an update, a store or a GPU. The rest then go to Context::resume.
class Pipeline {
 public:
  explicit Pipeline(const Model& model) : state_(model, [this] { ResumeAfterWait(); }) {}

  // Implements Engine::Run, with a pipeline from `pool`. That returns to the pool just before it
  // calls `done`. A job that has a plan ignores `request`.
  static void Run(const Model& model, ObjectPool<Pipeline>& pool, const Job& job,
                  const Request& request, const Context& context, OutputAllocator& allocator,
                  Result& result, Done done);

 private:
  // Moves `next_stage_` past the stages that this request does not need. Returns false at the end.
  bool FindNextStage();
  // Runs stages until one fails, one has to wait, or none is left.
  void RunStages(absl::Status status);
  void ResumeAfterWait();
  void Finish(absl::Status status);

  RequestState state_;
  int32_t job_items_ = 0;  // The request of a job with a plan points at this.
  size_t next_stage_ = 0;
  Done done_;
};

}  // namespace sparch
