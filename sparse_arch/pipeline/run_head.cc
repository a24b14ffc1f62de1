// The head stage.
#include <algorithm>

#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparse_arch/head/feed.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {
namespace {

// Small ranking requests go through the graph together, up to this many candidates. That bounds the
// graph's own memory, and the time to notice a cancellation. A ranking request is never split,
// because a head may compare its candidates with each other.
constexpr int64_t kCandidatesPerSlice = 1024;

struct Slice {
  int64_t requests = 0;
  int64_t candidates = 0;
};

// Takes as many ranking requests from the front of `counts` as may go through the graph together.
Slice NextSlice(const Head& head, std::span<const int32_t> counts) {
  Slice slice{1, counts[0]};
  const int64_t max_requests =
      head.one_request_at_a_time ? 1 : std::min(std::ssize(counts), kCandidatesPerSlice);
  while (slice.requests < max_requests &&
         slice.candidates + counts[slice.requests] <= kCandidatesPerSlice) {
    slice.candidates += counts[slice.requests++];
  }
  return slice;
}

// Copies one output of the graph to `end`, and moves `end` past it.
absl::Status AppendScores(const HeadOutput& output, Slice slice, const Graph::Value& value,
                          float*& end) {
  const std::vector<int64_t> shape = output.Shape(slice.requests, slice.candidates);
  // A model that calls squeeze() also loses the dimension of the rows when there is only one.
  const bool squeezed = shape[0] == 1 && value.shape == output.row_shape;
  if (value.shape != shape && !squeezed) {
    return Invalid("the head's output ", Quote(output.name), " has the shape [",
                   absl::StrJoin(value.shape, ", "), "], not [", absl::StrJoin(shape, ", "), "]");
  }
  end = std::copy_n(static_cast<const float*>(value.data), shape[0] * output.columns(), end);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunHead(RequestState& state) {
  const Schema& schema = state.model.schema;
  const Head& head = *state.model.head;
  const std::span<const Plan::Output> outputs = state.plan->outputs();
  state.head_outputs = state.arena.Allocate<std::byte>(state.layout.head_bytes());
  std::vector<uint32_t> wanted;  // positions among the graph's outputs
  std::vector<float*> ends;      // where the next values of each go
  std::vector<HeadFeed::Embedding> embeddings;
  bool all_per_candidate = true;
  for (size_t i = 0; i < outputs.size(); ++i) {
    auto* values = state.Locate<float>(state.layout.values(i));
    if (outputs[i].head_output) {
      wanted.push_back(*outputs[i].head_output);
      ends.push_back(values);
      all_per_candidate &= !outputs[i].request_only;
    } else if (i >= state.plan->reply_outputs().size()) {
      embeddings.push_back({values});
      if (outputs[i].sequence)
        embeddings.back().lengths = state.Locate<int32_t>(state.layout.lengths(i));
    }
  }

  HeadFeed feed(head, schema, embeddings, state.inputs.dense());
  for (std::span<const int32_t> left = state.request.candidates; !left.empty();) {
    const Slice slice = NextSlice(head, left);
    const std::span<const Graph::Value> inputs = feed.Next(left.first(slice.requests));
    left = left.subspan(slice.requests);
    // Many graphs cannot reshape a tensor that has no rows.
    if (slice.candidates == 0 && all_per_candidate) continue;
    if (auto status = state.context.Check(); !status.ok()) return status;
    absl::Status status = head.graph->Run(inputs, wanted, [&](size_t i, const Graph::Value& value) {
      return AppendScores(schema.head_outputs[wanted[i]], slice, value, ends[i]);
    });
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

}  // namespace sparch
