#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <stop_token>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "server/listen_address.h"

namespace sparch::server {

// Accepts connections until it is destroyed. While the process is out of file descriptors, they
// wait in the system's backlog. The libraries cannot do this job: gRPC 1.51 then stops accepting
// for good, and Prometheus's web server spins.
class Acceptor {
 public:
  // Takes a blocking socket. An error means that the connection was refused, and is logged.
  using Handler = std::function<absl::Status(Descriptor connection, const std::stop_token& stop)>;

  // Each of the threads accepts a connection, calls `handler`, and only then accepts another.
  Acceptor(ListeningSockets listening, int threads, Handler handler);
  ~Acceptor();

 private:
  void Run(const std::stop_token& stop);
  void Warn(const absl::Status& why);

  const ListeningSockets listening_;
  const Handler handler_;
  std::atomic<std::chrono::steady_clock::time_point> next_warning_;
  std::vector<std::jthread> threads_;
};

}  // namespace sparch::server
