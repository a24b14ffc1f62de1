#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/data_type.h"
#include "sparse_arch/memory/lease.h"

namespace sparch {

struct Tensor {
  // T must suit `type`.
  template <typename T>
  std::span<const T> As() const {
    return {reinterpret_cast<const T*>(data.data()), data.size() / sizeof(T)};
  }

  std::string_view name;
  DataType type = DataType::kFp32;
  // The shape is [rows] for the lengths of a sequence, [rows, steps, columns] for a padded
  // sequence, and otherwise [rows, columns]. The head's outputs may have any of these.
  int rank = 2;
  int64_t rows = 0;
  int64_t columns = 0;
  std::span<const std::byte> data;  // row-major, aligned to 64 bytes
  int64_t steps = 1;
  bool per_candidate = false;  // its rows or bags are the candidates', not the requests'
  bool sequence = false;       // the next output is its lengths
};

struct FeatureStats {
  uint64_t ids = 0;
  uint64_t empty_bags = 0;
  // For a feature that feeds several tables, the count of the table that refused the most.
  uint64_t out_of_range = 0;
};

// What a run saw. After a failure, what it saw until then.
struct Stats {
  uint64_t requests = 0;
  uint64_t candidates = 0;
  uint64_t unknown_features = 0;
  // Rows that repeating the request-only features for each candidate would also have read.
  uint64_t saved_lookups = 0;
  std::vector<FeatureStats> features;  // in the order of Schema::features
};

// The outputs of a run. It does not depend on the engine or the request, and may outlive both.
// Passing the same Result to the next run releases its outputs and reuses its memory.
struct Result {
  Result() = default;
  Result(Result&&) = default;
  Result& operator=(Result&&) = default;

  // For a run of a model with this many features.
  void Reset(size_t features) {
    outputs.clear();
    sequence.reset();
    lease = {};
    stats = {.features = std::move(stats.features)};
    stats.features.assign(features, {});
  }

  // Null if there is no such output.
  const Tensor* Find(std::string_view name) const {
    for (const Tensor& output : outputs) {
      if (output.name == name) return &output;
    }
    return nullptr;
  }

  std::vector<Tensor> outputs;
  Stats stats;
  // If the model has a mutable table: the last update that the outputs have; 0 is none.
  std::optional<int64_t> sequence;
  // Holds the data of all outputs. A copy keeps that alive after this Result is gone.
  Lease lease;
  // Holds their names.
  std::vector<char> names;
};

}  // namespace sparch
