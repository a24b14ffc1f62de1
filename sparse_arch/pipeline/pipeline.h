#pragma once

#include <cstddef>

#include "base/object_pool.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {

// Takes one request at a time through the stages that it needs. They run on the calling thread
// until one has to wait for an update, a store or a GPU. The rest then go to Context::resume.
class Pipeline {
 public:
  Pipeline(const Model& model, ObjectPool<Pipeline>& pool)
      : state_(model, [this] { ResumeAfterWait(); }), pool_(pool) {}

  // Implements Engine::Run. The pipeline returns itself to its pool just before it calls `done`.
  void Start(const Request& request, const Context& context, OutputAllocator& allocator,
             Result& result, Done done);

 private:
  // Moves `next_stage_` past the stages that this request does not need. Returns false at the end.
  bool FindNextStage();
  // Runs stages until one fails, one has to wait, or none is left.
  void RunStages(absl::Status status);
  void ResumeAfterWait();
  void Finish(absl::Status status);

  RequestState state_;
  ObjectPool<Pipeline>& pool_;
  size_t next_stage_ = 0;
  Done done_;
};

}  // namespace sparch
