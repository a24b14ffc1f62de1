#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/golden.pb.h"

namespace sparch {

// Returns the requests of `old` with new expected outputs, which the float64 reference computes
// from the model in `folder`. It reads only the rows that those requests look up.
absl::StatusOr<v1::GoldenRequests> RenewGolden(const std::string& folder,
                                               const v1::GoldenRequests& old);

}  // namespace sparch
