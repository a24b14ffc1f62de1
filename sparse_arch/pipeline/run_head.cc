// The head stage.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparse_arch/executors/thread_team.h"
#include "sparse_arch/head/feed.h"
#include "sparse_arch/memory/out_of_memory.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {
namespace {

// Copies one slice's rows of an output to their place among `all` of its rows.
absl::Status StoreScores(const HeadOutput& output, const Slice& slice, const Graph::Value& value,
                         float* all) {
  const std::vector<int64_t> shape = output.Shape(slice.requests, slice.candidates);
  // A model that calls squeeze() also loses the dimension of the rows when there is only one.
  const bool squeezed = shape[0] == 1 && value.shape == output.row_shape;
  if (value.shape != shape && !squeezed) {
    return Invalid("the head's output ", Quote(output.name), " has the shape [",
                   absl::StrJoin(value.shape, ", "), "], not [", absl::StrJoin(shape, ", "), "]");
  }
  if (output.request_only && slice.continues) return absl::OkStatus();
  const int64_t first = output.request_only ? slice.first_request : slice.first_candidate;
  std::copy_n(static_cast<const float*>(value.data), shape[0] * output.columns(),
              all + first * output.columns());
  return absl::OkStatus();
}

// Runs the graph on the slices of one request. Different slices may run at once.
class HeadRun {
 public:
  explicit HeadRun(const RequestState& state) : state_(state), model_(state.model) {
    const std::span<const Plan::Output> outputs = state.plan->outputs();
    for (size_t i = 0; i < outputs.size(); ++i) {
      auto* values = state.Locate<float>(state.layout.values(i));
      if (outputs[i].head_output) {
        wanted_.push_back(*outputs[i].head_output);
        places_.push_back(values);
        all_per_candidate_ &= !outputs[i].request_only;
      } else if (i >= state.plan->reply_outputs().size()) {
        embeddings_.push_back(
            {values, outputs[i].sequence ? state.layout.lengths(i).lengths_of : nullptr});
      }
    }
  }

  void RunUnlessFailed(const Slice& slice) {
    if (!status().ok()) return;
    const absl::Status outcome = CatchOutOfMemory([&] { return Run(slice); });
    const MutexLock lock(mutex_);
    status_.Update(outcome);
  }

  absl::Status status() {
    const MutexLock lock(mutex_);
    return status_;
  }

 private:
  absl::Status Run(const Slice& slice) const {
    // Many graphs cannot reshape a tensor that has no rows.
    if (slice.candidates == 0 && all_per_candidate_) return absl::OkStatus();
    if (auto status = state_.context.Checkpoint(); !status.ok()) return status;
    const HeadFeed feed{*model_.head,
                        model_.schema,
                        embeddings_,
                        state_.inputs.dense(),
                        state_.request.candidates,
                        state_.matrices};
    Arena copies(model_.options.scratch_memory.get());
    const auto store = [&](size_t i, const Graph::Value& value) {
      return StoreScores(model_.schema.head_outputs[wanted_[i]], slice, value, places_[i]);
    };
    return model_.head->graph->Run(feed.Inputs(slice, copies), wanted_, store, state_.context,
                                   model_.options.head_memory.get());
  }

  const RequestState& state_;
  const Model& model_;
  std::vector<uint32_t> wanted_;  // positions among the graph's outputs
  std::vector<float*> places_;    // where the rows of each go
  std::vector<HeadFeed::Embedding> embeddings_;
  bool all_per_candidate_ = true;
  Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::Status RunHead(RequestState& state) {
  state.head_outputs = state.arena.Allocate<std::byte>(state.layout.head_bytes());
  const std::span<const Slice> slices =
      CutIntoSlices(*state.model.head, state.request.candidates, state.arena);
  HeadRun run(state);
  if (ThreadTeam* team = state.model.options.executor->team()) {
    team->For(static_cast<uint32_t>(slices.size()),
              [&](uint32_t i) { run.RunUnlessFailed(slices[i]); });
  } else {
    for (const Slice& slice : slices) run.RunUnlessFailed(slice);
  }
  return run.status();
}

}  // namespace sparch
