// The C++ client.
//
//   sparch::client::Client client("127.0.0.1:8001");
//   absl::StatusOr<sparch::v1::PredictResponse> reply = client.Predict(request);
//
// request_builder.h makes requests, and tensors.h reads replies.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::client {

struct ClientOptions {
  // For each call.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // How much of that, at most half, a call waits for a server that is not listening yet.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(3);
};

// Thread-safe; calls share one connection, which is made on first use. Errors keep the server's
// status code. Replies of any size that the server allows are accepted.
class Client {
 public:
  // `target` is HOST:PORT, unix:PATH, or any other gRPC target.
  explicit Client(const std::string& target, const ClientOptions& options = {});
  ~Client();

  // The data of every tensor in the reply has the size that its shape says.
  absl::StatusOr<v1::PredictResponse> Predict(const v1::PredictRequest& request) const;
  // The same, reusing the memory of an earlier `reply`.
  absl::Status Predict(const v1::PredictRequest& request, v1::PredictResponse& reply) const;

  // Version 0 is the newest.
  absl::StatusOr<v1::ModelMetadata> GetModelMetadata(const std::string& model,
                                                     int64_t version = 0) const;
  absl::StatusOr<v1::ListModelsResponse> ListModels() const;

 private:
  class Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace sparch::client
