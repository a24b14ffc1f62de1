#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "tools/score/options.h"
#include "tools/score/scorer.h"

namespace sparch::score {

struct Summary {
  uint64_t rows = 0;  // in the output
  uint64_t bad_rows = 0;
  uint64_t blank_rows = 0;    // of only empty cells, which were passed over
  uint64_t resumed_rows = 0;  // that an earlier run had done, bad ones included
  std::string model;
  int64_t version = 0;
};

struct Hooks {
  // Gets the version that an interrupted run used, or 0.
  std::function<absl::StatusOr<std::unique_ptr<Scorer>>(int64_t earlier_version)> open_scorer;
  // Called several times a second, on the caller's thread. The fraction is unknown for a pipe.
  std::function<void(uint64_t rows, std::optional<double> fraction)> progress;
};

// Scores files into a file, which appears whole or not at all. If it fails for another reason than
// its input, or is killed, the same call goes on from where it was.
absl::StatusOr<Summary> RunJob(const Options& options, const Hooks& hooks);

}  // namespace sparch::score
