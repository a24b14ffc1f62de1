// The last step of a run that has a head or a top k.
#pragma once

#include <span>

#include "sparch/limits.h"
#include "sparch/request.h"
#include "sparch/result.h"

namespace sparch {

// Copies `tensors`, of fp32 or int32, into one new lease in `result`: in the request's output type,
// and with only its top candidates. The request's counts have been checked.
absl::Status Assemble(const Request& request, std::span<const Tensor> tensors, const Limits& limits,
                      OutputAllocator& allocator, Result& result);

}  // namespace sparch
