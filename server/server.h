#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparse_arch/limits.h"

namespace sparch::server {

struct ServerOptions {
  std::vector<std::string> model_folders;
  // Port 0 lets the system choose.
  std::string listen = "127.0.0.1:8001";
  std::string metrics_listen = "127.0.0.1:8002";  // or "off"
  // "auto", "cpu" or "cuda".
  std::string device = "auto";
  // Requests that run at once. 0 means one for each core that the process may use.
  int threads = 0;
  Limits limits;
  size_t max_request_bytes = size_t{256} << 20;
  // For all replies that are being computed or sent.
  size_t max_reply_memory = size_t{4} << 30;
};

// A running server.
class Server {
 public:
  // Loads every model, then listens.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);

  // Stops taking calls, and gives those in flight ten seconds.
  virtual ~Server() = default;

  virtual const std::string& address() const = 0;
  // Empty if off.
  virtual const std::string& metrics_address() const = 0;
};

}  // namespace sparch::server
