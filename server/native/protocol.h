#pragma once

#include <memory>

#include "server/wire/protocol.h"
#include "sparch/limits.h"

namespace sparch::server {

// Handles the messages of sparch.v1.Inference/Predict.
std::unique_ptr<Protocol> MakeNativeProtocol(const Limits& limits);

}  // namespace sparch::server
