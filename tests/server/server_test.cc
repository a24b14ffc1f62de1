// A real server on loopback, called through the client library.
#include "server/server.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "base/text.h"
#include "sparch/client.h"
#include "sparch/request_builder.h"
#include "sparch/tensors.h"
#include "tests/support/cuda_simulator/control.h"
#include "tests/support/oracle.h"
#include "tests/support/random_case.h"
#include "tests/support/status.h"
#include "tests/support/wire_request.h"

namespace sparch::test {
namespace {

using absl::StatusCode;

// On the CPU, and on the simulated GPU.
class Served : public testing::TestWithParam<std::string> {
 protected:
  Served() {
    simulator::Reset();
    options_.device = GetParam();
  }

  void Serve(const TestModel& model) {
    options_.model_folders = {model.path()};
    server_ = server::Server::Start(options_).value();
    ASSERT_TRUE(IsOk(server_->loaded().get()));
    client_.emplace(server_->address(), client::ClientOptions{.retries = 0});
  }

  absl::Status Predict(const TestRequest& request) {
    return client_->Predict(ToWire(EncodedRequest(request).get()), reply_);
  }

  server::ServerOptions options_{.listen = "127.0.0.1:0", .metrics_listen = "off", .threads = 2};
  std::unique_ptr<server::Server> server_;
  std::optional<client::Client> client_;
  v1::PredictResponse reply_;
};

class ServedOnce : public Served {};
class ServedOnGpu : public Served {};

INSTANTIATE_TEST_SUITE_P(On, Served, testing::Values("cpu", "cuda"),
                         [](const auto& test) { return test.param; });
INSTANTIATE_TEST_SUITE_P(On, ServedOnGpu, testing::Values("cuda"));
INSTANTIATE_TEST_SUITE_P(On, ServedOnce, testing::Values("cpu"));

TEST_P(Served, BuilderRequestGetsItsTensors) {
  Serve(SmallRanker());
  using Ids = std::vector<int64_t>;
  client::RequestBuilder builder;
  builder.AddRequest()
      .Set("history", Ids{1, 3})
      .Set("interests", Ids{0, 2}, std::vector{2.0F, 10.0F});
  builder.AddCandidate().Set("item", Ids{7}).AddCandidate();
  ASSERT_TRUE(IsOk(client_->Predict(*builder.Build("model"), reply_)));
  EXPECT_EQ(reply_.model(), "model");
  EXPECT_EQ(reply_.version(), 1);
  const v1::Tensor& pair = *client::FindOutput(reply_, "pair");
  const std::span<const float> values = *client::Floats(pair);
  EXPECT_EQ(std::vector(values.begin(), values.end()),
            (std::vector<float>{3, 3, 3, 3, 8, 8, 8, 8, 3, 3, 3, 3, 0, 0, 0, 0}));
  EXPECT_TRUE(IsInvalid(client::HalfBits(pair).status(), {"\"pair\" has the type TYPE_FP32"}));
  EXPECT_EQ(client::FindOutput(reply_, "nope"), nullptr);
  // One of them warms the model.
  EXPECT_EQ(simulator::GetCounts().launches, GetParam() == "cuda" ? 2U : 0U);
  EXPECT_EQ(simulator::GetCounts().pageable_copies, 0U);
}

TEST_P(Served, GoodAndBadRequestsAtOnceDoNotAffectEachOther) {
  Random random(11);
  const TestModel model = RandomModel(random);
  Serve(model);
  std::vector<std::jthread> callers(8);
  for (uint64_t seed = 0; seed < callers.size(); ++seed) {
    callers[seed] = std::jthread([&, seed] {
      Random own(seed);
      v1::PredictResponse reply;
      for (int n = 0; n < 25; ++n) {
        const TestRequest request = RandomRequest(model, own);
        v1::PredictRequest wire = ToWire(EncodedRequest(request).get());
        ASSERT_TRUE(IsOk(client_->Predict(wire, reply)));
        ASSERT_TRUE(MatchesOracle(FromWire(reply), model, request));
        wire.add_candidate_features()->set_values("stray");
        ASSERT_TRUE(IsInvalid(client_->Predict(wire, reply), {"no keys"}));
      }
    });
  }
}

TEST_P(Served, SharedMemoryGivesTheSameResults) {
  options_.enable_shared_memory = true;
  Random random(12);
  const TestModel model = RandomModel(random);
  Serve(model);
  const client::Client sharing(server_->address(), {.retries = 0, .shared_memory = true});
  std::vector<std::jthread> callers(4);
  for (uint64_t seed = 0; seed < callers.size(); ++seed) {
    callers[seed] = std::jthread([&, seed] {
      Random own(seed);
      v1::PredictResponse reply;
      for (int n = 0; n < 15; ++n) {
        const TestRequest request = RandomRequest(model, own);
        v1::PredictRequest wire = ToWire(EncodedRequest(request).get());
        ASSERT_TRUE(IsOk(sharing.Predict(wire, reply)));
        ASSERT_TRUE(MatchesOracle(FromWire(reply), model, request));
        wire.add_candidate_features()->set_values("stray");
        ASSERT_TRUE(IsInvalid(sharing.Predict(wire, reply), {"no keys"}));
      }
    });
  }
}

TEST_P(ServedOnce, RepliesInSharedMemoryOutliveTheServerAndTheClient) {
  options_.enable_shared_memory = true;
  Serve(SmallRanker());
  client_.emplace(server_->address(), client::ClientOptions{.shared_memory = true});
  constexpr int32_t kCandidates = 100'000;
  TestRequest request = SmallRequest();
  request.candidates = {kCandidates};
  std::vector<client::Reply> replies(3);
  for (int64_t item = 0; item < std::ssize(replies); ++item) {
    request.candidate_features[0].bags.assign(kCandidates, {item});
    // The first call in a region is too large for it, and makes it grow.
    for (int call = 0; call < 2; ++call)
      ASSERT_TRUE(IsOk(client_->Predict(ToWire(EncodedRequest(request).get()), replies[item])));
  }
  server_ = nullptr;
  client_.reset();
  std::vector<float> spare;
  for (size_t item = 0; item < replies.size(); ++item)
    EXPECT_EQ(replies[item].Find("pair")->Floats(spare)->back(), item + 1);
  EXPECT_TRUE(spare.empty());
  EXPECT_EQ(replies[0].version(), 1);
  EXPECT_EQ(replies[0].Find("nope"), nullptr);
}

TEST_P(ServedOnce, SharedMemoryIsOffUntilEnabled) {
  Serve(SmallRanker());
  client_.emplace(server_->address(), client::ClientOptions{.shared_memory = true});
  EXPECT_TRUE(
      Fails(Predict(SmallRequest()), StatusCode::kFailedPrecondition, {"--enable-shared-memory"}));
}

TEST_P(ServedOnce, MetadataAndUnknownModels) {
  Serve(SmallRanker());
  EXPECT_EQ(client_->ListModels()->ShortDebugString(), R"(models { name: "model" versions: 1 })");
  EXPECT_EQ(client_->GetModelMetadata("model", 1)->outputs(1).columns(), 8);
  EXPECT_TRUE(Fails(client_->GetModelMetadata("model", 2).status(), StatusCode::kNotFound,
                    {"no version 2"}));
  v1::PredictRequest request;
  request.set_model("other");
  EXPECT_TRUE(Fails(client_->Predict(request).status(), StatusCode::kNotFound,
                    {"\"other\"", "has \"model\""}));
}

TEST_P(Served, LargeRepliesWorkUpToTheLimit) {
  Random random(1);
  options_.limits.max_output_bytes = size_t{10'000} * 26 * 128 * 4;
  Serve({"collections { name: 'c' lookups { feature: 'f' table: 't' } }",
         {{"t", RandomTable(RowFormat::kInt8, 128, 10, random)}}});
  TestRequest request;
  for (int g = 0; g < 26; ++g) request.groups.push_back({Cat(g), {"f"}});
  const auto predict = [&](int32_t candidates) {
    request.candidates = {candidates};
    request.candidate_features = {{"f", {static_cast<size_t>(candidates), {3}}}};
    return Predict(request);
  };
  for (const int32_t candidates : {315, 316, 10'000}) {
    ASSERT_TRUE(IsOk(predict(candidates)));
    EXPECT_EQ(reply_.outputs(25).shape(0), candidates);
    EXPECT_TRUE(reply_.outputs(25).data() == reply_.outputs(0).data());
  }
  EXPECT_TRUE(IsInvalid(predict(10'001), {"over the limit"}));
}

TEST_P(Served, MessagesPastTheLimitAreRefused) {
  options_.max_request_bytes = 8 << 20;
  Serve(SmallRanker());
  TestRequest request = SmallRequest();
  request.candidate_features[0].bags[0].resize(1'000'000);
  EXPECT_TRUE(IsOk(Predict(request)));
  request.candidate_features[0].bags[0].resize(1'100'000);
  EXPECT_TRUE(Fails(Predict(request), StatusCode::kResourceExhausted, {"8388608"}));
  EXPECT_TRUE(IsOk(Predict(SmallRequest())));
}

TEST_P(Served, AbandonedCallsReleaseTheirMemory) {
  options_.limits.max_output_bytes = options_.max_reply_memory = 16 << 20;
  Serve(SmallRanker());
  TestRequest request = SmallRequest();
  request.candidates = {100'000};
  request.candidate_features[0].bags.resize(100'000);
  const v1::PredictRequest wire = ToWire(EncodedRequest(request).get());
  for (int n = 0; n < 60; ++n) {
    const client::Client impatient(server_->address(), {std::chrono::milliseconds(1 + n % 6)});
    impatient.Predict(wire, reply_).IgnoreError();
  }
  // This one needs all of the memory, once the server has seen the others go.
  request.candidates = {500'000};
  request.candidate_features[0].bags.resize(500'000);
  absl::Status status = Predict(request);
  for (int tries = 0; tries < 200 && absl::IsResourceExhausted(status); ++tries)
    status = Predict(request);
  EXPECT_TRUE(IsOk(status));
}

TEST_P(Served, StopsCleanlyUnderLoad) {
  Serve(SmallRanker());
  const v1::PredictRequest wire = ToWire(EncodedRequest(SmallRequest()).get());
  std::atomic<int> served = 0;
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      absl::Status status;
      while ((status = client_->Predict(wire).status()).ok()) ++served;
      EXPECT_TRUE(absl::IsUnavailable(status) || absl::IsCancelled(status)) << status;
    });
  }
  while (served < 100) std::this_thread::yield();
  server_ = nullptr;
}

TEST_P(ServedOnGpu, ACallInFlightFinishesWhileTheServerDrains) {
  options_.drain_seconds = 600;
  const TestModel model = SmallRanker();
  Serve(model);
  std::optional<simulator::Stall> stall(std::in_place);
  std::future<absl::Status> call =
      std::async(std::launch::async, [&] { return Predict(SmallRequest()); });
  simulator::Stall::AwaitStreams(1);

  const client::Client late(server_->address(), {.retries = 0});
  const std::jthread stopper([&] { server_ = nullptr; });
  while (late.ListModels().ok()) std::this_thread::yield();
  EXPECT_EQ(call.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  stall.reset();
  ASSERT_TRUE(IsOk(call.get()));
  EXPECT_TRUE(MatchesOracle(FromWire(reply_), model, SmallRequest()));
}

TEST_P(ServedOnce, AddressInUseIsRefusedByName) {
  const TestModel model = SmallRanker();
  const TempDir dir;
  for (const std::string& listen : {std::string("127.0.0.1:0"), "unix:" + dir.path() + "/socket"}) {
    options_.listen = listen;
    options_.metrics_listen = "127.0.0.1:0";
    Serve(model);
    server::ServerOptions second = options_;
    second.listen = server_->address();
    EXPECT_TRUE(Fails(server::Server::Start(second).status(), StatusCode::kAlreadyExists,
                      {"--listen", server_->address(), "in use"}));
    second.listen = "127.0.0.1:0";
    second.metrics_listen = server_->metrics_address();
    EXPECT_TRUE(Fails(server::Server::Start(second).status(), StatusCode::kAlreadyExists,
                      {"--metrics-listen", server_->metrics_address(), "in use"}));
    EXPECT_TRUE(IsOk(Predict(SmallRequest())));
  }
}

TEST_P(ServedOnce, ClientWaitsForAServerThatIsStarting) {
  const TempDir dir;
  options_.listen = "unix:" + dir.path() + "/socket";
  const std::jthread starter([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    Serve(SmallRanker());
  });
  const client::Client early(options_.listen, {.retries = 12});
  EXPECT_TRUE(IsOk(early.ListModels().status()));
}

TEST_P(ServedOnce, MalformedAddressesAreRefused) {
  for (const char* listen : {"127.0.0.1", "8001", "127.0.0.1:99999", "127.0.0.1:http", "unix:"}) {
    options_.listen = listen;
    EXPECT_TRUE(IsInvalid(server::Server::Start(options_).status(), {"--listen", listen}));
  }
}

}  // namespace
}  // namespace sparch::test
