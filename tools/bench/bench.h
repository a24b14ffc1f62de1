// `sparch bench`, which puts load on a server and reports latency and errors.
#pragma once

#include <ostream>
#include <vector>

#include "tools/common/connect.h"

namespace sparch::tools {

struct BenchOptions {
  Remote remote;
  // The file holds one JSON request, or one on each line. Without a file, random requests are
  // generated with the sizes below.
  std::string file;
  size_t candidates = 256;
  size_t request_length = 50;
  size_t candidate_length = 4;

  int32_t top_k = 0;
  bool batch = false;
  double seconds = 10;
  int concurrency = 0;          // Zero picks a default that suits the kind of loop.
  double rate = 0;              // Zero runs a closed loop.
  double p99_milliseconds = 0;  // If this is set, the highest rate that meets it is searched for.
  bool json = false;
};
absl::Status Bench(const BenchOptions& options, std::ostream& out);

// Returns the requests that Bench cycles through.
absl::StatusOr<std::vector<v1::PredictRequest>> MakeBenchRequests(const BenchOptions& options,
                                                                  const v1::ModelMetadata& model);

}  // namespace sparch::tools
