#pragma once

#include <span>
#include <vector>

#include "sparse_arch/head/head.h"

namespace sparch {

// Cuts a request's tensors into inputs for the graph, a few ranking requests at a time. Embeddings
// are never copied. Not thread-safe.
class HeadFeed {
 public:
  struct Embedding {
    const float* rows = nullptr;
    const int32_t* lengths = nullptr;  // for a sequence
  };

  // `dense` is in the schema's order, and `embeddings` in the head's. All have been checked.
  HeadFeed(const Head& head, const Schema& schema, std::span<const Embedding> embeddings,
           std::span<const float* const> dense)
      : head_(head),
        schema_(schema),
        embeddings_(embeddings),
        dense_(dense),
        ids_(embeddings.size()) {}

  // Returns the graph's inputs for the next ranking requests, given the number of candidates of
  // each. They are valid until the next call.
  std::span<const Graph::Value> Next(std::span<const int32_t> candidates);

 private:
  Graph::Value ValueOf(size_t input, std::span<const int32_t> candidates, int64_t total);
  Graph::Value DenseValue(size_t input, std::span<const int32_t> candidates, int64_t total);
  // Copies `values` into the integer type that the input declares.
  Graph::Value Integers(size_t input, const std::vector<int32_t>& values);

  const Head& head_;
  const Schema& schema_;
  std::span<const Embedding> embeddings_;
  std::span<const float* const> dense_;
  // These count what earlier calls of Next have used up.
  int64_t requests_ = 0;
  int64_t candidates_ = 0;
  std::vector<int64_t> ids_;  // one for each embedding

  std::vector<Graph::Value> values_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace sparch
