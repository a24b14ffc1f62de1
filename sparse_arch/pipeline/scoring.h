#pragma once

#include <thread>
#include <vector>

#include "sparse_arch/head/feed.h"
#include "sparse_arch/pipeline/pipeline.h"

namespace sparch {

// Takes a request that needs more than pooling through a Batch, then the head and the top k. It
// keeps its memory from one request to the next.
class Scoring {
 public:
  Scoring(const Model& model, ObjectPool<Batch>& batches, ObjectPool<Scoring>& home)
      : model_(model), batches_(batches), home_(home) {}

  static bool IsNeeded(const Schema& schema, const Request& request);

  // As Engine::Run. It returns itself to its pool just before it calls `done`.
  void Start(const Request& request, const Context& context, OutputAllocator& allocator,
             Result& result, Done done);

 private:
  absl::Status Prepare();
  absl::Status CheckHeadLimits() const;
  void OnPooled(absl::Status status);
  absl::Status Score();
  absl::Status FindDense();
  // Fills `scores_`. `pooled` are the head's inputs.
  absl::Status RunHead(std::span<const Tensor> pooled);
  void Finish(absl::Status status);

  const Model& model_;
  ObjectPool<Batch>& batches_;
  ObjectPool<Scoring>& home_;

  Request request_;
  Context context_;
  Limits limits_;
  OutputAllocator* allocator_ = nullptr;
  Result* result_ = nullptr;
  Done done_;
  std::thread::id caller_;

  Arena arena_;
  std::vector<std::string_view> names_;  // of the reply's outputs, but for the caller's groups
  std::vector<uint32_t> head_outputs_;   // those among them
  // The batch pools the others, then the caller's groups, then the head's inputs.
  std::vector<std::string_view> pooled_names_;
  std::vector<GroupSpec> groups_;
  Request pooling_;
  Result pooled_;
  std::vector<const float*> dense_;
  std::vector<Tensor> scores_;  // in the order of head_outputs_
  std::vector<Tensor> reply_;
};

}  // namespace sparch
