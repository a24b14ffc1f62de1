// Golden requests are a few requests that a model folder stores with their expected outputs.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/engine.h"
#include "sparch/v1/golden.pb.h"

namespace sparch {

// Runs `golden`, and overwrites its keys' values and lengths with what the engine returns.
absl::Status RunGolden(const Engine& engine, v1::GoldenRequest& golden);

struct KeyError {
  bool ok() const { return wrong == 0; }

  std::string key;
  size_t values = 0;
  size_t wrong = 0;  // The number of values that are outside their tolerance.
  double largest = 0;
  double largest_tolerance = 0;
};

// Returns the error of each key. `actual` and `expected` must hold the same requests.
std::vector<KeyError> CompareGolden(const v1::GoldenRequests& expected,
                                    const v1::GoldenRequests& actual);

// Replays the engine's own golden requests. Fails only if they cannot be run.
absl::StatusOr<std::vector<KeyError>> ReplayGolden(const Engine& engine);

// Returns DATA_LOSS, naming the first key that has wrong values, if there is one.
absl::Status CheckKeyErrors(const std::vector<KeyError>& errors);

}  // namespace sparch
