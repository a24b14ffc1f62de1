#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/golden.pb.h"

namespace sparch {

// The requests of `old`, with the float64 reference's answers for the model in `folder`. It reads
// only the rows that they name.
absl::StatusOr<v1::GoldenRequests> RenewGolden(const std::string& folder,
                                               const v1::GoldenRequests& old);

}  // namespace sparch
