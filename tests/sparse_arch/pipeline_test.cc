// How a request moves through the stages: what is checked first, how it resumes, and the top k.
#include <gtest/gtest.h>

#include <algorithm>
#include <future>

#include "sparch/devices.h"
#include "sparch/errors.h"
#include "sparse_arch/files/model_folder.h"
#include "tests/support/delayed_store.h"
#include "tests/support/spy_executor.h"
#include "tests/support/status.h"
#include "tests/support/test_model.h"
#include "tests/support/test_request.h"

namespace sparch::test {
namespace {

class Stages : public testing::Test {
 protected:
  // Runs `request_` with a top k, and counts it in `pooled_` if it gets as far as pooling.
  absl::Status RunTopK(TopK top_k, Result& result) {
    const EncodedRequest encoded(request_);
    Request request = encoded.get();
    request.top_k = top_k;
    return engine_->Run(request, buffers_, result);
  }

  // Loads the model with the table "wide" in a store that answers once it is opened.
  std::shared_ptr<DelayedStore> LoadWithStore(Resume defer = nullptr) {
    auto store = std::make_shared<DelayedStore>(ParseModelFolder(model_.path()).value().tables[0]);
    engine_ = model_.Load(
        {.executor = spy_, .placements = {{{nullptr, store}}, {{}}}, .defer = std::move(defer)});
    return store;
  }

  Random random_{3};
  const TestModel model_{R"(
      tables { name: "wide" }
      tables { name: "narrow" }
      collections { name: "user" request_only: true lookups { feature: "user" table: "wide" } }
      collections { name: "item"
        lookups { feature: "item" table: "narrow" key: "score" }
        lookups { feature: "item" table: "wide" key: "item" }
        lookups { feature: "item" table: "wide" key: "list" pooling: NONE }
        lookups { feature: "item" table: "wide" key: "padded" pooling: NONE padded: true
                  max_length: 2 } })",
                         {{"wide", RandomTable(RowFormat::kFp32, 3, 10, random_)},
                          {"narrow", RandomTable(RowFormat::kFp32, 1, 10, random_)}}};
  TestRequest request_{.candidates = {4, 0, 2},
                       .request_features = {{"user", {{1}, {2}, {3, 4}}}},
                       .candidate_features = {{"item", {{1}, {2, 3}, {}, {4, 5, 6}, {7}, {7}}}},
                       .outputs = {"score", "user", "item", "padded"}};
  std::atomic<int> pooled_ = 0;
  std::thread::id pooled_on_;
  const std::shared_ptr<Executor> spy_ =
      std::make_shared<SpyExecutor>(MakeCpuExecutor(), [this](const Work& /*work*/) {
        pooled_on_ = std::this_thread::get_id();
        ++pooled_;
      });
  BufferPool buffers_{1 << 20};
  Result result_;
  std::unique_ptr<Engine> engine_ = model_.Load({.executor = spy_});
};

TEST_F(Stages, TopKKeepsTheBestRowsOfEveryOutputInEveryType) {
  Result fp32;
  ASSERT_TRUE(IsOk(RunTopK({}, fp32)));
  const std::span<const float> scores = fp32.Find("score")->As<float>();
  std::vector<int32_t> order = {0, 1, 2, 3};
  std::ranges::sort(order, {}, [&](int32_t row) { return std::pair(-scores[row], row); });
  // The last request's two candidates tie, and so keep their order.
  const std::vector<int32_t> indices = {order[0], order[1], order[2], 0, 1};
  const std::vector<int32_t> rows = {order[0], order[1], order[2], 4, 5};

  for (const DataType type : {DataType::kFp32, DataType::kFp16, DataType::kBf16}) {
    request_.output_type = type;
    Result all;
    ASSERT_TRUE(IsOk(RunTopK({}, all)));
    ASSERT_TRUE(IsOk(RunTopK({.k = 3}, result_)));
    ASSERT_EQ(result_.outputs.size(), all.outputs.size() + 2);
    for (const Tensor& whole : all.outputs) {
      std::vector<std::byte> expected(whole.data.begin(), whole.data.end());
      if (whole.per_candidate) {
        expected.clear();
        const size_t size = whole.data.size() / whole.rows;
        for (const int32_t row : rows)
          std::ranges::copy(whole.data.subspan(row * size, size), std::back_inserter(expected));
      }
      EXPECT_TRUE(std::ranges::equal(result_.Find(whole.name)->data, expected)) << whole.name;
      EXPECT_EQ(result_.Find(whole.name)->rows, whole.per_candidate ? 5 : 3) << whole.name;
    }
    EXPECT_TRUE(std::ranges::equal(result_.Find("top_k.indices")->As<int32_t>(), indices));
    EXPECT_TRUE(
        std::ranges::equal(result_.Find("top_k.lengths")->As<int32_t>(), std::vector{3, 0, 2}));
  }
}

TEST_F(Stages, AWrongTopKIsRefusedBeforeAnyPooling) {
  EXPECT_TRUE(IsInvalid(RunTopK({.k = -1}, result_), {"at least 1"}));
  EXPECT_TRUE(IsInvalid(RunTopK({"item", 1}, result_), {"one value per candidate"}));
  EXPECT_TRUE(IsInvalid(RunTopK({"list", 1}, result_), {"a row per id"}));
  EXPECT_TRUE(IsInvalid(RunTopK({"absent", 1}, result_), {"neither a group nor a key"}));
  request_.groups = {{"top_k.indices", {"item"}}};
  EXPECT_TRUE(IsInvalid(RunTopK({"score", 1}, result_), {"reserved"}));
  request_.groups = {{"top_k", {"padded"}}};
  EXPECT_TRUE(IsInvalid(RunTopK({"score", 1}, result_), {"reserved"}));
  EXPECT_EQ(pooled_, 0);
}

TEST_F(Stages, ErrorsCarryTheirFeatureAndBag) {
  request_.candidate_features[0].bags[3][1] = 10;
  EXPECT_EQ(GetErrorDetails(RunTopK({}, result_)), (ErrorDetails{"item", 3}));
  // A missing feature is found by the check stage, which comes before ids are looked at.
  request_.request_features.clear();
  EXPECT_EQ(GetErrorDetails(RunTopK({}, result_)), (ErrorDetails{"user"}));
  request_.outputs = {"absent"};
  EXPECT_EQ(GetErrorDetails(RunTopK({}, result_)), ErrorDetails());
}

TEST_F(Stages, ALackOfMemoryIsRetryable) {
  BufferPool full(1);
  const absl::Status status = engine_->Run(EncodedRequest(request_).get(), full, result_);
  EXPECT_TRUE(absl::IsResourceExhausted(status));
  EXPECT_TRUE(GetErrorDetails(status).retryable);
}

TEST_F(Stages, ARequestWithoutScratchMemoryFailsAlone) {
  const auto scratch = std::make_shared<BufferPool>(1 << 20);
  engine_ = model_.Load({.scratch_memory = scratch});
  {
    const Lease all = scratch->Allocate(1 << 20).value();
    EXPECT_TRUE(absl::IsResourceExhausted(RunTopK({}, result_)));
  }
  EXPECT_TRUE(IsOk(RunTopK({}, result_)));
  EXPECT_EQ(scratch->leased_bytes(), 0U);
}

TEST_F(Stages, RewritingIdsStopsOnceTheRequestIsCancelled) {
  // The last id is out of range, which makes the stage rewrite all of them, and would be its error.
  request_.candidate_features[0].bags[5].assign(200'000, 1);
  request_.candidate_features[0].bags[5].back() = 10;
  std::atomic<bool> cancelled = false;
  const Context context{.cancelled = &cancelled, .yield = [&] { cancelled = true; }};
  EXPECT_TRUE(
      absl::IsCancelled(engine_->Run(EncodedRequest(request_).get(), buffers_, result_, context)));
}

TEST_F(Stages, AfterAStoreTheRestGoesToTheContextOrElseToTheEnginesDefault) {
  for (const bool in_context : {true, false}) {
    std::promise<std::function<void()>> rest;
    const Resume keep = [&](std::function<void()> task) { rest.set_value(std::move(task)); };
    const Resume unused = [](const std::function<void()>& /*task*/) { ADD_FAILURE(); };
    const std::shared_ptr<DelayedStore> store = LoadWithStore(in_context ? unused : keep);
    const EncodedRequest request(request_);
    std::optional<absl::Status> outcome;
    pooled_ = 0;
    engine_->Run(request.get(), {.resume = in_context ? keep : nullptr}, buffers_, result_,
                 [&](absl::Status status) { outcome = std::move(status); });
    store->Open();
    const std::function<void()> task = rest.get_future().get();
    EXPECT_EQ(pooled_, 0);
    task();
    EXPECT_EQ(outcome, absl::OkStatus());
    EXPECT_EQ(pooled_, 1);
    engine_ = nullptr;
  }
}

TEST_F(Stages, ACallerThatBlocksPoolsOnItsOwnThread) {
  const std::shared_ptr<DelayedStore> store = LoadWithStore();
  store->Open();
  for (int i = 0; i < 20; ++i) {
    ASSERT_TRUE(IsOk(RunTopK({}, result_)));
    EXPECT_EQ(pooled_on_, std::this_thread::get_id());
  }
}

}  // namespace
}  // namespace sparch::test
