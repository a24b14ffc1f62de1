// Tests tables that are not in RAM, with stores that answer later and with several executors.
#include <gtest/gtest.h>

#include <future>

#include "sparch/devices.h"
#include "sparch/errors.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/updates/update.h"
#include "tests/support/backend.h"
#include "tests/support/blocking_call.h"
#include "tests/support/delayed_store.h"
#include "tests/support/oracle.h"
#include "tests/support/spy_executor.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

// "far" is in a store and is pooled by the first executor. "near" is in the second one's memory.
class SplitModel : public testing::Test {
 protected:
  SplitModel() {
    const auto executor = [this](size_t index) {
      return std::make_shared<SpyExecutor>(MakeCpuExecutor(), [this, index](const Work& work) {
        tasks_[index] += work.tasks.size();
        EXPECT_FALSE(work.sole_writer);
      });
    };
    store_ = std::make_shared<DelayedStore>(ModelFolder::Open(model_.path()).value().tables[0]);
    engine_ = model_.Load({.placements = {{{executor(0), store_}}, {{executor(1)}}}});
    engine_->Run(encoded_.get(), {.cancelled = &cancelled_}, outputs_, result_,
                 [this](absl::Status status) { done_.set_value(std::move(status)); });
  }

  Random random_{5};
  const TestModel model_{R"(
      tables { name: "far" out_of_range: SKIP }
      tables { name: "near" mutable: true }
      collections { name: "user" request_only: true
        lookups { feature: "u" table: "far" pooling: MEAN }
        lookups { feature: "u" table: "near" } }
      collections { name: "candidate"
        lookups { feature: "i" table: "near" }
        lookups { feature: "j" table: "far" weighted: true } }
      groups { name: "all" keys: ["u@near", "j", "i", "u@far", "j"] })",
                         {{"far", RandomTable(RowFormat::kInt4, 7, 10, random_, 2)},
                          {"near", RandomTable(RowFormat::kFp32, 3, 10, random_)}}};
  const TestRequest request_{
      .candidates = {1, 2},
      .request_features = {{"u", {{9, 2, 9}, {}}}},
      .candidate_features = {{"i", {{1}, {2}, {3}}}, {"j", {{2, 77}, {5}, {9}}, {1, 2, 3, 4}}},
      .id_type = DataType::kInt32};
  const EncodedRequest encoded_{request_};
  std::atomic<bool> cancelled_ = false;
  std::array<size_t, 2> tasks_{};
  PoisonedOutputs outputs_;
  Result result_;
  std::promise<absl::Status> done_;
  std::future<absl::Status> outcome_ = done_.get_future();
  std::shared_ptr<DelayedStore> store_;
  std::unique_ptr<Engine> engine_;
};

TEST_F(SplitModel, DelayedStoreAndTwoExecutorsFillOneOutput) {
  EXPECT_EQ(outcome_.wait_for(std::chrono::seconds(0)), std::future_status::timeout);
  EXPECT_EQ(store_->fetched, (std::vector<int64_t>{9, 2, 5}));
  store_->Open();
  ASSERT_TRUE(IsOk(outcome_.get()));
  EXPECT_TRUE(MatchesOracle(result_, model_, request_));
  EXPECT_EQ(tasks_, (std::array<size_t, 2>{2, 2}));
}

TEST_F(SplitModel, RequestThatWouldGatherTooMuchIsRefusedUnread) {
  store_->fetched.clear();
  Result result;
  EXPECT_TRUE(IsInvalid(
      engine_->Run(encoded_.get(), outputs_, result, {.limits = Limits{.max_gathered_bytes = 64}}),
      {"distinct rows", "limit of 64 B"}));
  EXPECT_TRUE(store_->fetched.empty());
  store_->Open();
}

TEST_F(SplitModel, UpdateThatWaitsForAStoreLetsOtherRequestsThrough) {
  BlockingCall update([this] { EXPECT_TRUE(IsOk(engine_->Apply({}, 1))); });
  // This request looks up nothing, so it does not need the store.
  const EncodedRequest other({.candidates = {0}, .outputs = {"i"}});
  Result result;
  for (int i = 0; i < 20; ++i) {
    EXPECT_FALSE(update.finished());
    EXPECT_TRUE(IsOk(engine_->Run(other.get(), outputs_, result)));
    EXPECT_EQ(result.sequence, 0);
  }
  store_->Open();
  update.Join();
  EXPECT_TRUE(IsOk(outcome_.get()));
  EXPECT_EQ(result_.sequence, 0);
}

TEST_F(SplitModel, StoreFailureFailsTheRequest) {
  store_->Open(absl::UnavailableError("down"));
  EXPECT_EQ(outcome_.get(), WithErrorDetails(absl::UnavailableError("down"), {.retryable = true}));
  EXPECT_TRUE(result_.outputs.empty());
}

TEST_F(SplitModel, RequestCancelledWhileWaitingIsNotPooled) {
  cancelled_ = true;
  store_->Open();
  EXPECT_TRUE(absl::IsCancelled(outcome_.get()));
  EXPECT_EQ(tasks_, (std::array<size_t, 2>{0, 0}));
}

TEST_F(SplitModel, EngineWaitsForRequestsInFlight) {
  BlockingCall destructor([this] { engine_ = nullptr; });
  EXPECT_FALSE(destructor.finished());
  store_->Open();
  destructor.Join();
  EXPECT_TRUE(MatchesOracle(result_, model_, request_));
}

}  // namespace
}  // namespace sparch::test
