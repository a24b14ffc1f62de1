// What the engine is asked. Every protocol adapts to this one type, and the engine alone checks it.
//
// A Request only points at the caller's memory, which must stay as it is until the run completes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/data_type.h"

namespace sparch {

// TorchRec's KeyedJaggedTensor. With B bags per key, the bag of key k and row b has
// lengths[k * B + b] ids, and `values` holds all bags in that order. Each buffer is aligned to
// its element type.
struct KeyedJagged {
  std::span<const std::string_view> keys;
  std::span<const std::byte> lengths;
  std::span<const std::byte> values;
  std::span<const std::byte> weights;  // one fp32 per value, or empty
  DataType lengths_type = DataType::kInt32;
  DataType values_type = DataType::kInt64;
};

struct GroupSpec {
  std::string_view name;
  std::span<const std::string_view> keys;
  // Repeats its rows for the candidates even if all of its keys are request-only. Not for
  // sequences.
  bool per_candidate = false;
};

// Row-major fp32, with a row for each candidate, or for a request-only feature each request.
struct DenseTensor {
  std::string_view name;
  std::span<const std::byte> values;
};

// As in inference.proto. A `k` of 0 keeps all candidates, in their order.
struct TopK {
  std::string_view output;
  int32_t k = 0;
};

// One or more ranking requests.
struct Request {
  // The number of candidates of each.
  std::span<const int32_t> candidates;
  // One bag per key and ranking request.
  std::span<const KeyedJagged> request_features;
  // One bag per key and candidate.
  std::span<const KeyedJagged> candidate_features;
  // The head's outputs, groups or keys, then the caller's own groups. If both are empty, the
  // model's default outputs.
  std::span<const std::string_view> outputs;
  std::span<const GroupSpec> groups;
  DataType output_type = DataType::kFp32;
  std::span<const DenseTensor> dense_features;
  TopK top_k;
};

}  // namespace sparch
