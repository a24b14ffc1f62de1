// The dense head: a graph, with each of its inputs matched to something that the model has.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "sparse_arch/head/graph.h"
#include "sparse_arch/plan/plan.h"

namespace sparch {

inline constexpr std::string_view kMappingInput = "candidate_to_request";

struct Head {
  // Matches the inputs, and tries the graph on random inputs, to learn the outputs, which it adds
  // to `schema`. A mismatch is named.
  static absl::StatusOr<std::shared_ptr<const Head>> Bind(std::unique_ptr<Graph> graph,
                                                          Schema& schema);

  // A group or a key that the graph takes, or takes the lengths of.
  struct Embedding {
    std::string label;  // for its output in a plan
    std::vector<std::string> keys;
    Plan::Output shape;  // without a name; request_only unless it is repeated per candidate
  };

  struct Input {
    enum class Kind : uint8_t { kEmbedding, kLengths, kDense, kMapping };
    Kind kind;
    uint32_t index = 0;  // among the embeddings, or the schema's dense features
    bool flat = false;   // it has one column, and no dimension for it
  };

  std::unique_ptr<Graph> graph;
  std::vector<Embedding> embeddings;
  std::vector<Input> inputs;  // in the graph's order
  // It takes kMappingInput, so request-only inputs are not repeated.
  bool unexpanded = false;
  // Its requests would affect each other, or it takes a request's sequence and has no way to tell
  // whose candidates are whose.
  bool one_request_at_a_time = false;
};

}  // namespace sparch
