// Golden requests: a few requests that a model folder keeps with their right answers.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/engine.h"
#include "sparch/v1/golden.pb.h"

namespace sparch {

// Runs `golden` and stores, in it, what the engine returns for each of its keys: values and
// lengths, but not tolerances.
absl::Status RunGolden(const Engine& engine, v1::GoldenRequest& golden);

struct KeyError {
  bool ok() const { return wrong == 0; }

  std::string key;
  size_t values = 0;
  size_t wrong = 0;  // outside their tolerance
  double largest = 0;
  double largest_tolerance = 0;
};

// How far `actual` is from `expected`, which has the same requests, for each key.
std::vector<KeyError> CompareGolden(const v1::GoldenRequests& expected,
                                    const v1::GoldenRequests& actual);

// Replays the engine's own golden requests. Fails only if they cannot be run.
absl::StatusOr<std::vector<KeyError>> ReplayGolden(const Engine& engine);

// Names the first key that is wrong.
absl::Status CheckKeyErrors(const std::vector<KeyError>& errors);

}  // namespace sparch
