#pragma once

#include <cstddef>

#include "sparch/context.h"

namespace sparch {

// Checks a context every few milliseconds of a long loop, without reading the clock at each turn.
class PeriodicCheck {
 public:
  explicit PeriodicCheck(const Context& context) : context_(context) {}

  // Counts work on this many values, and returns true if the loop must stop. It then stays true.
  bool ShouldStop(size_t values) {
    values_ += values;
    if (values_ >= kInterval) {
      values_ = 0;
      status_.Update(context_.Checkpoint());
    }
    return !status_.ok();
  }

  const absl::Status& status() const { return status_; }

 private:
  static constexpr size_t kInterval = size_t{1} << 16;

  const Context& context_;
  size_t values_ = 0;
  absl::Status status_;
};

}  // namespace sparch
