#pragma once

#include <functional>

namespace sparch::server {

// Every tag on the server's completion queue points at one of these. It gets gRPC's `ok`.
using Event = std::function<void(bool ok)>;

}  // namespace sparch::server
