#pragma once

#include <optional>

#include "server/log.h"
#include "server/options.h"

namespace sparch::server {

struct Flags {
  ServerOptions server;
  Level log_level = Level::kInfo;
  bool json_log = false;
};

// Returns an exit status if there is nothing more to do, as after --help or a mistake.
std::optional<int> ParseFlags(int argc, char** argv, Flags& flags);

}  // namespace sparch::server
