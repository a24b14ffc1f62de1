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
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "sparch/v1/admin.pb.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::client {

// All but the name are paths of PEM files.
struct Tls {
  // That signed the server's certificate. Empty means the system's.
  std::string ca;
  // For a server that asks for a client's certificate.
  std::string certificate;
  std::string key;
  // In the server's certificate, if it is not the target's host.
  std::string server_name;
};

struct ClientOptions {
  // For each call, its retries included.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  // A call that finds a server down or overloaded moves on to the next. After trying all it waits,
  // twice as long each time up to two seconds, and goes round again up to `retries` times.
  int retries = 5;
  std::chrono::milliseconds backoff = std::chrono::milliseconds(100);
  // If its files cannot be read, every call says so.
  std::optional<Tls> tls;
  // Sent with Load, Unload and Learn.
  std::string admin_token;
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

  // As in admin.proto. Each reaches one server, so give such a client one target.
  absl::StatusOr<v1::ServerStatus> GetStatus() const;
  absl::StatusOr<v1::ServerStatus> Load(const std::string& model, int64_t version = 0) const;
  absl::StatusOr<v1::ServerStatus> Unload(const std::string& model, int64_t version = 0) const;

  // Never retried, because a step that seems to have failed may have been taken.
  absl::StatusOr<v1::LearnResponse> Learn(const v1::LearnRequest& request) const;

 private:
  class Servers;
  std::unique_ptr<Servers> servers_;
};

}  // namespace sparch::client
