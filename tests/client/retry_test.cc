// The client against scripted gRPC servers on loopback.
#include <grpcpp/grpcpp.h>
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "sparch/client.h"
#include "sparch/v1/inference.grpc.pb.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

using namespace std::chrono_literals;

// Answers its first `failures` calls with `code`. For DEADLINE_EXCEEDED it stays silent instead.
class Scripted final : public v1::Inference::Service {
 public:
  explicit Scripted(grpc::StatusCode code = grpc::OK, int failures = 1000,
                    const std::string& address = "127.0.0.1:0")
      : code_(code), failures_(failures) {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port_);
    server_ = builder.RegisterService(this).BuildAndStart();
  }

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

  grpc::Status Predict(grpc::ServerContext* context, const v1::PredictRequest* /*request*/,
                       v1::PredictResponse* /*reply*/) override {
    if (++calls > failures_) return grpc::Status::OK;
    while (code_ == grpc::DEADLINE_EXCEEDED && !context->IsCancelled())
      std::this_thread::sleep_for(1ms);
    return {code_, "scripted"};
  }

  std::atomic<int> calls = 0;

 private:
  const grpc::StatusCode code_;
  const int failures_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

absl::Status Call(const std::string& targets,
                  const client::ClientOptions& options = {.retries = 2, .backoff = 1ms}) {
  return client::Client(targets, options).Predict({}).status();
}

TEST(Client, TakesServersInTurn) {
  Scripted a;
  Scripted b;
  const client::Client client(a.address() + ", " + b.address());
  for (int n = 0; n < 6; ++n) EXPECT_TRUE(IsOk(client.Predict({}).status()));
  EXPECT_EQ(a.calls, 3);
  EXPECT_EQ(b.calls, 3);
}

TEST(Client, MovesOnFromAServerThatCannotHelp) {
  Scripted good;
  for (const grpc::StatusCode code :
       {grpc::UNAVAILABLE, grpc::RESOURCE_EXHAUSTED, grpc::NOT_FOUND}) {
    Scripted bad(code);
    EXPECT_TRUE(IsOk(Call(bad.address() + "," + good.address(), {.retries = 0})));
    EXPECT_EQ(bad.calls, 1);
  }
}

TEST(Client, RetriesAreBounded) {
  Scripted recovers(grpc::RESOURCE_EXHAUSTED, 2);
  EXPECT_TRUE(IsOk(Call(recovers.address())));
  Scripted down(grpc::UNAVAILABLE);
  EXPECT_TRUE(Fails(Call(down.address()), absl::StatusCode::kUnavailable, {down.address()}));
  EXPECT_EQ(down.calls, 3);
  // The next try would come after the deadline.
  EXPECT_TRUE(absl::IsUnavailable(Call(down.address(), {.backoff = 1h})));
  EXPECT_EQ(down.calls, 4);
}

TEST(Client, DoesNotWaitBecauseAnotherFoundTheServerDown) {
  const std::string address = Scripted().address();
  const client::Client old(address, {.retries = 0});
  EXPECT_TRUE(absl::IsUnavailable(old.Predict({}).status()));
  Scripted back(grpc::OK, 0, address);
  EXPECT_TRUE(IsOk(Call(address, {.retries = 0})));
}

TEST(Client, DoesNotRetryWhatWouldFailAgain) {
  for (const grpc::StatusCode code : {grpc::INVALID_ARGUMENT, grpc::NOT_FOUND}) {
    Scripted server(code);
    EXPECT_EQ(Call(server.address()).raw_code(), code);
    EXPECT_EQ(server.calls, 1);
  }
}

TEST(Client, GivesUpAtTheDeadline) {
  Scripted silent(grpc::DEADLINE_EXCEEDED);
  EXPECT_TRUE(absl::IsDeadlineExceeded(Call(silent.address(), {.timeout = 100ms})));
}

}  // namespace
}  // namespace sparch::test
