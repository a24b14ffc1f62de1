#include "server/rpc/listener.h"

#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>

#include "base/text.h"
#include "server/log.h"

namespace sparch::server {
namespace {

int Milliseconds(double seconds) { return static_cast<int>(seconds * 1000); }

}  // namespace

absl::StatusOr<Listener> Listen(grpc::ServerBuilder& builder, const ListenAddress& address,
                                const std::shared_ptr<grpc::ServerCredentials>& credentials,
                                const ServerOptions& options) {
  int port = 0;
  builder.AddListeningPort(address.text(), credentials, &port);
  // Otherwise a second server on the same port would silently take half of the traffic.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.SetMaxReceiveMessageSize(static_cast<int>(options.max_request_bytes));
  // gRPC would inflate a message in full before it looks at its size.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  // Cancelling a call does not free what is stuck in the socket of a client that has stopped; this
  // closes it. Stock clients allow a server's pings at any rate.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS,
                             Milliseconds(options.send_timeout_seconds));
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS,
                             Milliseconds(2 * options.send_timeout_seconds));
  if (options.max_connection_age_seconds > 0)
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS,
                               Milliseconds(options.max_connection_age_seconds));

  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return absl::UnavailableError(Cat("cannot listen on ", address.text()));
  return Listener{std::move(server), address.WithPort(port)};
}

void CaptureLibraryLogs() {
  gpr_set_log_function([](gpr_log_func_args* entry) {
    const bool error = entry->severity == GPR_LOG_SEVERITY_ERROR;
    Log(error ? Level::kWarning : Level::kDebug, "gRPC reports", {{"text", entry->message}});
  });
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char* /*file*/, int /*line*/, const std::string& text) {
        Log(Level::kWarning, "Protobuf reports", {{"text", text}});
      });
}

}  // namespace sparch::server
