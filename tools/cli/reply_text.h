// A reply, for programs and for people. Its tensors must have passed client::CheckTensor.
#pragma once

#include <ostream>

#include "sparch/v1/inference.pb.h"

namespace sparch::cli {

// One line of JSON whose floats round-trip. As in Protobuf's JSON, the values that JSON lacks are
// the strings "NaN", "Infinity" and "-Infinity".
void PrintJsonReply(const v1::PredictResponse& reply, std::ostream& out);

// Each output's type, shape and first values.
void PrintReplySummary(const v1::PredictResponse& reply, std::ostream& out);

}  // namespace sparch::cli
