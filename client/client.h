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
  // For each call, its retries included.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // A call that finds a server down or overloaded moves on to the next. After trying all it waits,
  // twice as long each time up to two seconds, and goes round again up to `retries` times.
  int retries = 5;
  std::chrono::milliseconds backoff = std::chrono::milliseconds(100);
};

// Thread-safe; calls take the servers in turn, and connect on first use. Errors keep the server's
// status code. Replies of any size that the server allows are accepted.
class Client {
 public:
  // `targets` is one or more, with commas between, of HOST:PORT, unix:PATH or another gRPC target.
  explicit Client(const std::string& targets, const ClientOptions& options = {});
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
  class Servers;
  std::unique_ptr<Servers> servers_;
};

}  // namespace sparch::client
