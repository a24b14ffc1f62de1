// Synthetic models and traffic for demos and benchmarks: see docs/performance.md.
#pragma once

#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparse_arch/tables/table_info.h"

namespace sparch::tools {

struct Workload {
  struct Feature {
    std::string name;
    size_t table = 0;
    bool request_only = false;
    // Lengths are uniform on 0 to twice the mean, unless they are fixed at it.
    int mean_length = 1;
    bool fixed_length = false;
    bool sequence = false;
  };

  std::vector<TableInfo> tables;
  std::vector<Feature> features;
  int32_t candidates = 0;  // A typical request has this many.
  double exponent = 1.05;  // Ids follow a power law with this exponent, which must exceed 1.
};

std::vector<std::string> WorkloadNames();

// `scale` multiplies the rows of every table.
absl::StatusOr<Workload> MakeWorkload(const std::string& name, double scale);

// Writes model.pbtxt and random tables into `folder`, which exists. Each side's pooled features
// make one group, "user" or "candidate".
absl::Status WriteModel(const Workload& workload, const std::string& folder, uint64_t seed);

// Holds either the request-only or the per-candidate features, laid out as a KeyedJaggedTensor.
struct SideSample {
  std::vector<std::string> keys;
  std::vector<int32_t> lengths;
  std::vector<int64_t> ids;
};

// Ids follow the workload's power law, scattered over the table, or are uniform.
SideSample SampleSide(const Workload& workload, bool request_only, int32_t bags, bool uniform_ids,
                      std::mt19937_64& random);

}  // namespace sparch::tools
