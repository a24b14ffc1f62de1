#pragma once

#include <future>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/options.h"

namespace sparch::server {

// A running server.
class Server {
 public:
  // Listens, and starts loading the models.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const ServerOptions& options);

  // Turns not ready, stops taking calls, and waits for those in flight.
  virtual ~Server() = default;

  // Comes once every model has been tried. After an error, the server is of no use.
  virtual std::shared_future<absl::Status> loaded() const = 0;

  virtual const std::string& address() const = 0;
  // These two are empty if there is none.
  virtual const std::string& metrics_address() const = 0;
  virtual const std::string& admin_address() const = 0;
};

}  // namespace sparch::server
