// Cuts a request's tensors into slices, each of which is one run of the graph.
#pragma once

#include <span>
#include <vector>

#include "kernels/pool_task.h"
#include "sparse_arch/head/head.h"
#include "sparse_arch/memory/arena.h"

namespace sparch {

// Either some whole ranking requests, or some of the candidates of one.
struct Slice {
  uint32_t first_request = 0;
  uint32_t requests = 0;
  uint32_t first_candidate = 0;
  uint32_t candidates = 0;
  bool continues = false;  // an earlier slice has the request's first candidates
};

// Small ranking requests share a slice, if the head allows that. A large one is cut only if the
// head's rows are independent. The slices depend on nothing else, so neither do the scores.
std::span<const Slice> CutIntoSlices(const Head& head, std::span<const int32_t> candidates,
                                     Arena& arena);

// It points at a request's tensors, which have all been checked. Thread-safe.
struct HeadFeed {
  struct Embedding {
    const float* rows = nullptr;
    const Bags* sequence = nullptr;  // it gives the lengths, if the embedding is a sequence
  };

  // Returns the graph's inputs. Embeddings are never copied, and other copies go in `arena`.
  std::vector<Graph::Value> Inputs(const Slice& slice, Arena& arena) const;

  const Head& head;
  const Schema& schema;
  std::span<const Embedding> embeddings;  // in the head's order
  std::span<const float* const> dense;    // in the schema's order
  std::span<const int32_t> candidates;    // the count of each ranking request
  std::span<const Bags> matrices;         // in the order of the schema's features
};

}  // namespace sparch
