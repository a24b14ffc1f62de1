// The id graph: the part of a model that computes ids from its inputs, before any lookup.
#pragma once

#include <memory>
#include <vector>

#include "sparse_arch/head/head.h"

namespace sparch {

struct IdGraph {
  // Matches the graph's inputs and outputs to the model's features, and adds to `schema` what it
  // reads.
  static absl::StatusOr<std::shared_ptr<const IdGraph>> Bind(std::unique_ptr<Graph> graph,
                                                             Schema& schema);

  std::unique_ptr<Graph> graph;
  // These are in the graph's order. Request-only ones are never repeated.
  std::vector<Head::Input> inputs;
  // The position among the graph's outputs of each of Schema::id_graph_outputs.
  std::vector<uint32_t> outputs;
  // True if its metadata says that no output depends on the other candidates.
  bool independent_rows = false;
};

}  // namespace sparch
