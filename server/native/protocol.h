#pragma once

#include "server/wire/protocol.h"
#include "sparch/limits.h"

namespace sparch::server {

// Handles the messages of sparch.v1.Inference/Predict.
Protocol MakeNativeProtocol(const Limits& limits);

}  // namespace sparch::server
