#include "sparse_arch/head/feed.h"

#include <algorithm>
#include <numeric>

namespace sparch {
namespace {

template <typename T>
T* NewCopy(std::vector<std::vector<std::byte>>& copies, size_t count) {
  // One element is added, so that even an empty copy has an address.
  return reinterpret_cast<T*>(copies.emplace_back((count + 1) * sizeof(T)).data());
}

}  // namespace

std::span<const Graph::Value> HeadFeed::Next(std::span<const int32_t> candidates) {
  const int64_t total = std::reduce(candidates.begin(), candidates.end(), int64_t{0});
  values_.clear();
  copies_.clear();
  for (size_t i = 0; i < head_.inputs.size(); ++i) {
    values_.push_back(ValueOf(i, candidates, total));
    if (head_.inputs[i].flat) values_.back().shape.pop_back();
  }
  for (size_t e = 0; e < embeddings_.size(); ++e) {
    if (!head_.embeddings[e].shape.sequence) continue;
    const bool request_only = head_.embeddings[e].shape.request_only;
    const int32_t* first = embeddings_[e].lengths + (request_only ? requests_ : candidates_);
    ids_[e] = std::reduce(first, first + (request_only ? std::ssize(candidates) : total), ids_[e]);
  }
  requests_ += std::ssize(candidates);
  candidates_ += total;
  return values_;
}

Graph::Value HeadFeed::ValueOf(size_t input, std::span<const int32_t> candidates, int64_t total) {
  const auto [kind, index, flat] = head_.inputs[input];
  if (kind == InputKind::kDense) return DenseValue(input, candidates, total);
  if (kind == InputKind::kMapping) {
    std::vector<int32_t> owners;
    for (size_t r = 0; r < candidates.size(); ++r)
      owners.insert(owners.end(), candidates[r], static_cast<int32_t>(r));
    return Integers(input, owners);
  }
  const Plan::Output& shape = head_.embeddings[index].shape;
  const auto [rows, lengths] = embeddings_[index];
  const int64_t first = shape.request_only ? requests_ : candidates_;
  const int64_t bags = shape.request_only ? std::ssize(candidates) : total;
  const int64_t columns = shape.columns;
  const int64_t steps = shape.padded_length;
  if (kind == InputKind::kLengths)
    return Integers(input, {lengths + first, lengths + first + bags});
  if (!shape.sequence) return {rows + first * columns, {bags, columns}};
  if (steps > 0) return {rows + first * steps * columns, {bags, steps, columns}};
  return {rows + ids_[index] * columns,
          {std::reduce(lengths + first, lengths + first + bags, int64_t{0}), columns}};
}

Graph::Value HeadFeed::DenseValue(size_t input, std::span<const int32_t> candidates,
                                  int64_t total) {
  const uint32_t index = head_.inputs[input].index;
  const DenseFeature& feature = schema_.dense[index];
  const int64_t dim = feature.dim;
  if (!feature.request_only) return {dense_[index] + candidates_ * dim, {total, dim}};
  const float* row = dense_[index] + requests_ * dim;
  if (head_.takes_mapping) return {row, {std::ssize(candidates), dim}};
  auto* const repeated = NewCopy<float>(copies_, total * dim);
  float* next = repeated;
  for (const int32_t count : candidates) {
    for (int32_t c = 0; c < count; ++c) next = std::copy_n(row, dim, next);
    row += dim;
  }
  return {repeated, {total, dim}};
}

Graph::Value HeadFeed::Integers(size_t input, const std::vector<int32_t>& values) {
  const auto as = [&]<typename T>(T* copy) {
    std::ranges::copy(values, copy);
    return Graph::Value{copy, {std::ssize(values)}};
  };
  return head_.graph->inputs()[input].type == DataType::kInt32
             ? as(NewCopy<int32_t>(copies_, values.size()))
             : as(NewCopy<int64_t>(copies_, values.size()));
}

}  // namespace sparch
