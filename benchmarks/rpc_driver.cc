// rpc_driver FOLDER SCALE REQUESTS SECONDS SPARCH BARE PYTHON: calls the three servers that rpc.py
// has started with the same `ranking` requests, and prints its figures as JSON.
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/codegen/client_unary_call.h>

#include <cmath>
#include <iostream>

#include "benchmarks/traffic.h"
#include "benchmarks/turns.h"
#include "sparch/client.h"
#include "sparch/engine.h"
#include "sparch/memory.h"
#include "sparch/tensors.h"
#include "sparch/tune_malloc.h"
#include "tests/support/wire_request.h"
#include "tools/bench/load_run.h"

namespace sparch {
namespace {

constexpr double kP99Milliseconds = 10;
constexpr int kConcurrency = 16;
// This matches FP32_TOLERANCE in bridge.py.
constexpr double kTolerance = 400 * 0x1p-19;

// Sends and receives slices, and copies nothing.
class RawClient {
 public:
  explicit RawClient(const std::string& target) {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    channel_ = grpc::CreateCustomChannel(target, grpc::InsecureChannelCredentials(), arguments);
  }

  absl::Status Call(const std::string& request, size_t* reply_bytes = nullptr) const {
    const grpc::Slice slice(request.data(), request.size(), grpc::Slice::STATIC_SLICE);
    grpc::ClientContext context;
    grpc::ByteBuffer reply;
    const grpc::Status status = grpc::internal::BlockingUnaryCall(
        channel_.get(), {"/sparch.v1.Inference/Predict", grpc::internal::RpcMethod::NORMAL_RPC},
        &context, grpc::ByteBuffer(&slice, 1), &reply);
    if (reply_bytes != nullptr) *reply_bytes = reply.Length();
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }

 private:
  std::shared_ptr<grpc::Channel> channel_;
};

void RequireSameOutputs(const v1::PredictResponse& ours, const v1::PredictResponse& theirs) {
  const auto close = [](float a, float b) { return std::abs(a - b) <= kTolerance; };
  for (const v1::Tensor& tensor : ours.outputs()) {
    const v1::Tensor* other = client::FindOutput(theirs, tensor.name());
    if (other == nullptr ||
        !std::ranges::equal(client::Floats(tensor).value(), client::Floats(*other).value(), close))
      throw std::runtime_error("the servers disagree on " + tensor.name());
  }
}

tools::LoadRunner Runner(const RawClient& client, const std::vector<std::string>& requests,
                         double seconds) {
  return [&client, &requests, seconds](double rate) {
    return tools::RunLoad(
        {seconds, kConcurrency, rate},
        [&](size_t, uint64_t number) { return client.Call(requests[number % requests.size()]); },
        [](double, uint64_t) {});
  };
}

void Main(const std::vector<std::string>& arguments) {
  KeepFreedMemory();
  const tools::Workload workload =
      tools::MakeWorkload("ranking", std::stod(arguments.at(1))).value();
  const size_t count = std::stoul(arguments.at(2));
  Traffic traffic(workload);
  std::vector<v1::PredictRequest> messages;
  std::vector<std::string> bytes;
  for (size_t i = 0; i < count; ++i) {
    messages.push_back(test::ToWire(traffic.Add(workload.candidates)));
    messages.back().set_model("ranking");
    bytes.push_back(messages.back().SerializeAsString());
  }

  const client::Client shipped(arguments.at(4));
  const RawClient ours(arguments.at(4));
  const RawClient bare(arguments.at(5));
  const RawClient python(arguments.at(6));
  RequireSameOutputs(shipped.Predict(messages[0]).value(),
                     client::Client(arguments.at(6)).Predict(messages[0]).value());
  size_t reply_bytes = 0;
  size_t bare_bytes = 0;
  Require(ours.Call(bytes[0], &reply_bytes));
  Require(bare.Call(bytes[0], &bare_bytes));
  if (bare_bytes > reply_bytes) throw std::runtime_error("the bare server sends too much");

  const std::unique_ptr<Engine> engine = Engine::Load(arguments.at(0)).value();
  BufferPool outputs(size_t{1} << 30);
  Result result;
  v1::PredictResponse reply;
  const std::vector<double> p50 = TimeInTurn(
      {[&](size_t i) { Require(engine->Run(traffic.requests()[i], outputs, result)); },
       [&](size_t i) { Require(bare.Call(bytes[i])); },
       [&](size_t i) { Require(ours.Call(bytes[i])); },
       // Use new requests, because the last round's rows are still in the server's cache.
       [&](size_t i) { Require(shipped.Predict(messages[(i + count / 2) % count], reply)); },
       [&](size_t i) { Require(python.Call(bytes[i])); }},
      count, /*passes=*/2);
  const double seconds = std::stod(arguments.at(3));
  const std::vector<double> rates = tools::SearchRates(
      kP99Milliseconds, {Runner(ours, bytes, seconds), Runner(python, bytes, seconds)});
  std::cout << R"({"microseconds": {"engine": )" << p50[0] << R"(, "bare_call": )" << p50[1]
            << R"(, "sparch": )" << p50[2] << R"(, "sparch_with_its_client": )" << p50[3]
            << R"(, "python_server": )" << p50[4] << R"(}, "per_second": {"sparch": )" << rates[0]
            << R"(, "python_server": )" << rates[1] << "}}\n";
}

}  // namespace
}  // namespace sparch

int main(int argc, char** argv) { return sparch::RunDriver(argc, argv, sparch::Main); }
