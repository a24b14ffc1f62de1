#include "sparse_arch/golden/golden.h"

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include "base/text.h"
#include "sparch/devices.h"
#include "sparse_arch/golden/renew.h"
#include "tests/support/spy_executor.h"
#include "tests/support/status.h"
#include "tests/support/test_model.h"

namespace sparch::test {
namespace {

class Golden : public testing::Test {
 protected:
  Golden() {
    std::ofstream(model_.path() + "/model.pbtxt", std::ios::app) << "golden: 'golden.binpb'";
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
        format_version: 1
        requests {
          candidates: 2
          features { name: "u" request_only: true lengths: 2 ids: [1, 3] }
          features { name: "s" lengths: [0, 1] ids: 8 }
          keys { name: "u" values: [3, 3, 3, 3.001] tolerances: [0, 0, 0, 0.002] }
          keys { name: "s" values: [9, 9, 9, 9] tolerances: [0, 0, 0, 0] lengths: [0, 1] }
        })",
                                                              &golden_));
  }

  absl::Status Replay(const std::string& bytes) {
    Overwrite(model_.path() + "/golden.binpb", bytes);
    const auto engine = Engine::Load(model_.path(), {.limits = {1, 1}});
    if (!engine.ok()) return engine.status();
    const auto errors = ReplayGolden(**engine);
    return errors.ok() ? CheckKeyErrors(*errors) : errors.status();
  }

  absl::Status Replay() { return Replay(golden_.SerializeAsString()); }
  v1::GoldenRequest::Key& key(int index) {
    return *golden_.mutable_requests(0)->mutable_keys(index);
  }

  const TestModel model_{R"(
      collections { name: "user" request_only: true lookups { feature: "u" table: "t" pooling: MEAN } }
      collections { name: "c" lookups { feature: "s" table: "t" pooling: NONE max_length: 3 padded: true } }
      groups { name: "u" keys: ["u", "u"] })",
                         {{"t", CountingTable()}}};
  v1::GoldenRequests golden_;
};

constexpr absl::StatusCode kDataLoss = absl::StatusCode::kDataLoss;

TEST_F(Golden, PassesWithinTheToleranceAndNoFurther) {
  EXPECT_TRUE(IsOk(Replay()));
  for (const float wrong : {3.003F, NAN, INFINITY}) {
    key(0).set_values(3, wrong);
    EXPECT_TRUE(Fails(Replay(), kDataLoss, {"key \"u\" has 1 wrong values of 4"}));
  }
}

TEST_F(Golden, WrongLengthsFail) {
  key(1).mutable_lengths()->SwapElements(0, 1);
  EXPECT_TRUE(Fails(Replay(), kDataLoss, {"key \"s\""}));
}

TEST_F(Golden, DamagedFileFails) {
  const std::string bytes = golden_.SerializeAsString();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_TRUE(Fails(Replay(bytes.substr(0, size)), kDataLoss, {"golden.binpb"})) << size;
  }
  golden_.set_format_version(2);
  EXPECT_TRUE(IsInvalid(Replay(), {"newer"}));
}

TEST_F(Golden, RenewedAnswersAreExactAndTight) {
  ASSERT_TRUE(IsOk(Replay()));
  golden_ = RenewGolden(model_.path(), golden_).value();
  EXPECT_EQ(key(0).values(3), 3);
  EXPECT_GT(key(0).tolerances(3), 0);
  EXPECT_LT(key(0).tolerances(3), 2e-6);
  EXPECT_TRUE(IsOk(Replay()));
}

// Runs a golden request that has one id for each of `features`, and returns how many runs it took.
int CountRuns(int features, const std::string& settings) {
  std::string lookups;
  v1::GoldenRequest golden;
  golden.add_candidates(1);
  for (int f = 0; f < features; ++f) {
    lookups += Cat("lookups { feature: 'f", f, "' table: 't' ", settings, " }");
    v1::GoldenRequest::Feature& feature = *golden.add_features();
    feature.set_name(Cat("f", f));
    feature.add_lengths(1);
    feature.add_ids(f % 10);
    golden.add_keys()->set_name(feature.name());
  }
  int runs = 0;
  const TestModel model(Cat("collections { name: 'c' ", lookups, " }"), {{"t", CountingTable()}});
  const auto engine = model.Load(
      {.executor = std::make_shared<SpyExecutor>(MakeCpuExecutor(), [&](const Work&) { ++runs; })});
  EXPECT_TRUE(IsOk(RunGolden(*engine, golden)));
  for (int f = 0; f < features; ++f)
    EXPECT_EQ(std::ranges::count(golden.keys(f).values(), f % 10 + 1), 4) << f;
  return runs;
}

TEST(GoldenRuns, KeysShareARunUnlessTheirOutputsAreLarge) {
  EXPECT_EQ(CountRuns(500, ""), 1);
  // Each of these outputs has 6.4 MB.
  EXPECT_EQ(CountRuns(4, "pooling: NONE padded: true max_length: 400000"), 2);
}

}  // namespace
}  // namespace sparch::test
