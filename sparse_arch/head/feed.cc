#include "sparse_arch/head/feed.h"

#include <algorithm>
#include <numeric>

namespace sparch {
namespace {

// Makes the inputs of one slice.
class SliceFeed {
 public:
  SliceFeed(const HeadFeed& feed, const Slice& slice, Arena& arena)
      : feed_(feed), slice_(slice), arena_(arena) {}

  Graph::Value ValueOf(size_t input) {
    const auto [kind, index, flat] = feed_.head.inputs[input];
    if (kind == InputKind::kDense) {
      const DenseFeature& dense = feed_.schema.dense[index];
      return Matrix(feed_.dense[index], dense.dim, dense.request_only);
    }
    if (kind == InputKind::kIds) {
      const Feature& feature = feed_.schema.features[index];
      return Matrix(static_cast<const int64_t*>(feed_.matrices[index].ids), feature.length,
                    feature.request_only);
    }
    if (kind == InputKind::kMapping) {
      return Integers(input, slice_.candidates, [&](auto* next) {
        for (uint32_t r = 0; r < slice_.requests; ++r) next = std::fill_n(next, CandidatesOf(r), r);
      });
    }
    const Plan::Output& shape = feed_.head.embeddings[index].shape;
    const HeadFeed::Embedding& embedding = feed_.embeddings[index];
    const uint32_t first = shape.request_only ? slice_.first_request : slice_.first_candidate;
    const uint32_t bags = shape.request_only ? slice_.requests : slice_.candidates;
    const int64_t columns = shape.columns;
    const int64_t steps = shape.padded_length;
    if (kind == InputKind::kLengths) {
      return Integers(input, bags, [&](auto* lengths) {
        for (uint32_t i = 0; i < bags; ++i)
          lengths[i] = static_cast<int32_t>(BagLength(*embedding.sequence, first + i));
      });
    }
    if (!shape.sequence) return {embedding.rows + first * columns, {bags, columns}};
    if (steps > 0) return {embedding.rows + first * steps * columns, {bags, steps, columns}};
    const uint32_t start = BagStart(*embedding.sequence, first);
    return {embedding.rows + start * columns,
            {BagStart(*embedding.sequence, first + bags) - start, columns}};
  }

 private:
  uint32_t CandidatesOf(uint32_t request) const {
    return slice_.requests == 1 ? slice_.candidates
                                : feed_.candidates[slice_.first_request + request];
  }

  template <typename T>
  Graph::Value Matrix(const T* values, int64_t dim, bool request_only) {
    if (!request_only) return {values + slice_.first_candidate * dim, {slice_.candidates, dim}};
    const T* row = values + slice_.first_request * dim;
    if (feed_.head.takes_mapping) return {row, {slice_.requests, dim}};
    T* const repeated = arena_.Allocate<T>(slice_.candidates * dim).data();
    T* next = repeated;
    for (uint32_t r = 0; r < slice_.requests; ++r, row += dim) {
      for (uint32_t c = 0; c < CandidatesOf(r); ++c) next = std::copy_n(row, dim, next);
    }
    return {repeated, {slice_.candidates, dim}};
  }

  // Calls `fill` with room for `count` integers of the type that the input declares.
  template <typename Fill>
  Graph::Value Integers(size_t input, uint32_t count, const Fill& fill) {
    const auto filled = [&](auto values) {
      fill(values.data());
      return Graph::Value{values.data(), {count}};
    };
    return feed_.head.graph->inputs()[input].type == DataType::kInt32
               ? filled(arena_.Allocate<int32_t>(count))
               : filled(arena_.Allocate<int64_t>(count));
  }

  const HeadFeed& feed_;
  const Slice& slice_;
  Arena& arena_;
};

}  // namespace

std::span<const Slice> CutIntoSlices(const Head& head, std::span<const int32_t> candidates,
                                     Arena& arena) {
  const uint32_t most = head.slice_candidates;
  const auto total = std::reduce(candidates.begin(), candidates.end(), size_t{0});
  const std::span<Slice> slices = arena.Allocate<Slice>(candidates.size() + total / most);
  size_t count = 0;
  uint32_t first = 0;
  bool has_room = false;  // another request may join the last slice
  for (uint32_t r = 0; r < candidates.size(); first += candidates[r++]) {
    const auto own = static_cast<uint32_t>(candidates[r]);
    // Many graphs cannot reshape a tensor that has no rows, so an empty request stays with a
    // neighbour, which is then not cut.
    if (has_room && (slices[count - 1].candidates + own <= most || own == 0 ||
                     slices[count - 1].candidates == 0)) {
      slices[count - 1].candidates += own;
      has_room = ++slices[count - 1].requests < most;
      continue;
    }
    const bool before_empty = r + 1 < candidates.size() && candidates[r + 1] == 0;
    const bool cut = head.independent_rows && own > most && !before_empty;
    const uint32_t parts = cut ? (own + most - 1) / most : 1;
    for (uint32_t part = 0; part < parts; ++part) {
      const uint32_t begin = own * part / parts;
      slices[count++] = {r, 1, first + begin, own * (part + 1) / parts - begin, part > 0};
    }
    has_room = parts == 1 && !head.one_request_at_a_time;
  }
  return slices.first(count);
}

std::vector<Graph::Value> HeadFeed::Inputs(const Slice& slice, Arena& arena) const {
  SliceFeed feed(*this, slice, arena);
  std::vector<Graph::Value> values;
  values.reserve(head.inputs.size());
  for (size_t i = 0; i < head.inputs.size(); ++i) {
    values.push_back(feed.ValueOf(i));
    if (head.inputs[i].flat) values.back().shape.pop_back();
  }
  return values;
}

}  // namespace sparch
