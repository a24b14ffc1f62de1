// Publishes and follows updates and gradient steps when the disk, the network or memory fails.
#include "sparse_arch/updates/update_log.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "base/text.h"
#include "sparse_arch/learn/learner.h"
#include "sparse_arch/loader/load_model.h"
#include "sparse_arch/model/build_model.h"
#include "tests/support/status.h"
#include "tests/support/test_model.h"
#include "tests/support/test_request.h"

namespace {

// If set, the next call of link runs this, and fails with the errno that it returns.
std::function<int(const char* from, const char* to)> next_link;

int RealLink(const char* from, const char* to) { return linkat(AT_FDCWD, from, AT_FDCWD, to, 0); }

}  // namespace

// This replaces the C library's function in the test program.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): those names are reserved
extern "C" int link(const char* from, const char* to) noexcept {
  if (!next_link) return RealLink(from, to);
  errno = std::exchange(next_link, nullptr)(from, to);
  return -1;
}

namespace sparch::test {
namespace {

// The table has one column of zeros. Its id map is full, and gives id 100 + r the row r.
class UpdatedModel : public testing::Test {
 protected:
  static constexpr int64_t kRows = 1792;

  static TestTable Zeros() {
    TestTable table = ConstantRows(RowFormat::kFp32, 1, kRows, [](size_t) { return 0.0F; });
    for (int64_t row = 0; row < kRows - 1; ++row) {
      table.map_ids.push_back(100 + row);
      table.map_rows.push_back(row);
    }
    return table;
  }

  // Returns an update that sets every row to `value`.
  static Update Filling(float value) {
    TableUpdate change;
    for (int64_t row = 0; row < kRows; ++row) {
      change.rows.push_back(row);
      std::ranges::copy(std::as_bytes(std::span(&value, 1)), std::back_inserter(change.weights));
    }
    return {{change}};
  }

  // Returns Filling(value), which also gives ids -1 to -50 a row.
  static Update Admitting(float value) {
    Update update = Filling(value);
    for (int64_t id = -50; id < 0; ++id) update.tables[0].admit_ids.push_back(id);
    update.tables[0].admit_rows.resize(50);
    return update;
  }

  absl::StatusOr<int64_t> Publish(const Update& update) const {
    return PublishUpdate(folder_, base_, update);
  }

  // Takes a step that subtracts 1 from the row of id 100, if the row has no state yet.
  static absl::StatusOr<Learner::Step> Step(Learner& learner, const Context& context = {}) {
    return learner.Learn(RequestFor(100).get(), std::vector<float>{2}, {1}, context);
  }

  static EncodedRequest RequestFor(int64_t id) {
    return EncodedRequest({.candidates = {1}, .candidate_features = {{"f", {{id}}}}});
  }

  static float Read(const Engine& engine, int64_t id) {
    BufferPool buffers(1 << 20);
    Result result;
    EXPECT_TRUE(IsOk(engine.Run(RequestFor(id).get(), buffers, result)));
    return *reinterpret_cast<const float*>(result.outputs[0].data.data());
  }

  float ReadInNewReplica(int64_t id) const { return Read(*LoadModel(model_.path()).value(), id); }
  std::string PathOf(int sequence) const {
    return Cat(model_.path(), "/updates/", sequence, ".safetensors");
  }

  const TestModel model_{
      "tables { name: 't' mutable: true optimizer: ADAGRAD out_of_range: SKIP } "
      "collections { name: 'c' lookups { feature: 'f' table: 't' } }",
      {{"t", Zeros()}}};
  const ModelFolder folder_ = ParseModelFolder(model_.path()).value();
  const std::string base_ = BaseFingerprint(folder_).value();
  const std::shared_ptr<MemoryLimit> limit_ = std::make_shared<MemoryLimit>(0);
};

// NFS is simulated: the link is made, and the call fails as it does when the reply is lost.
TEST_F(UpdatedModel, ALinkThatReportsFailureAfterSucceedingPublishesOnce) {
  const std::unique_ptr<Learner> learner = Learner::Open(folder_, base_).value();
  int64_t sequence = 0;
  for (const int code : {EEXIST, EIO}) {
    const auto lose_reply = [code](const char* from, const char* to) {
      EXPECT_EQ(RealLink(from, to), 0);
      return code;
    };
    next_link = lose_reply;
    EXPECT_EQ(Publish(Filling(5)).value(), ++sequence);
    next_link = lose_reply;
    EXPECT_EQ(Step(*learner).value().sequence, ++sequence);
    EXPECT_EQ(next_link, nullptr);
    EXPECT_EQ(LastUpdate(model_.path()).value(), sequence);
    if (code == EEXIST) {
      EXPECT_EQ(ReadInNewReplica(100), 4);
    }
  }
}

TEST_F(UpdatedModel, AnEqualFileOfAnotherPublisherIsNotTakenForOurs) {
  next_link = [](const char* from, const char* to) {
    std::filesystem::copy_file(from, to);
    return EEXIST;
  };
  EXPECT_EQ(Step(*Learner::Open(folder_, base_).value()).value().sequence, 2);
}

TEST_F(UpdatedModel, ALinkWhoseOutcomeIsUnknownIsNotTriedAgain) {
  next_link = [](const char* /*from*/, const char* /*to*/) { return EEXIST; };
  EXPECT_TRUE(Fails(Publish(Filling(5)).status(), absl::StatusCode::kUnavailable,
                    {"may have been published"}));
}

TEST_F(UpdatedModel, WithoutHardLinksAnExclusiveRenamePublishes) {
  next_link = [](const char* /*from*/, const char* /*to*/) { return EPERM; };
  EXPECT_EQ(Publish(Filling(5)).value(), 1);
  EXPECT_EQ(ReadInNewReplica(100), 5);
}

TEST_F(UpdatedModel, TheLearnerFindsDamageAnywhereInALongLog) {
  const std::unique_ptr<Learner> learner = Learner::Open(folder_, base_).value();
  for (int step = 0; step < 40; ++step) ASSERT_TRUE(IsOk(Step(*learner).status()));
  std::filesystem::rename(PathOf(2), PathOf(2) + ".moved");
  Step(*learner).IgnoreError();  // A step checks only 32 files.
  for (int step = 0; step < 3; ++step) {
    EXPECT_TRUE(Fails(Step(*learner).status(), absl::StatusCode::kFailedPrecondition,
                      {"update 2 is missing"}));
  }
  std::filesystem::copy_file(PathOf(2) + ".moved", PathOf(2));
  EXPECT_TRUE(IsOk(Step(*learner).status()));
}

TEST_F(UpdatedModel, AnUpdateWithoutRoomChangesNothingAndAppliesLater) {
  LoadedModel loaded =
      LoadAndVerify(folder_, {.engine = {.memory_limit = limit_}, .follow_updates = true}).value();
  ASSERT_TRUE(IsOk(Publish(Admitting(5)).status()));
  size_t in_memory = 0;
  const auto apply = [&](const Update& update, int64_t sequence) {
    in_memory = limit_->used(MemoryUse::kUpdates);
    return loaded.engine->Apply(update, sequence);
  };
  std::set<bool> was_read;
  for (absl::Status status; !(status = loaded.log->CatchUp(apply)).ok();) {
    ASSERT_TRUE(Fails(status, absl::StatusCode::kResourceExhausted, {"no room"}));
    ASSERT_EQ(Read(*loaded.engine, 100), 0);
    ASSERT_EQ(limit_->used(), 0U);
    was_read.insert(in_memory > 0);
    limit_->set_limit(limit_->limit() + 1024);
  }
  EXPECT_EQ(was_read.size(), 2U) << "both the file and the id map's growth were refused";
  EXPECT_GE(in_memory, kRows * (sizeof(int64_t) + sizeof(float)));
  EXPECT_EQ(Read(*loaded.engine, -1), 5);
  // The map has doubled.
  EXPECT_EQ(limit_->used(MemoryUse::kIdMaps), IdMap::Bytes(kRows - 1));
  EXPECT_EQ(limit_->used(), limit_->used(MemoryUse::kIdMaps));
  loaded.engine.reset();
  EXPECT_EQ(limit_->used(), 0U);
}

TEST_F(UpdatedModel, AStepWithoutRoomIsNotTakenAndWorksLater) {
  ASSERT_TRUE(IsOk(Publish(Admitting(5)).status()));
  const auto when_it_fits = [&](const auto& attempt) {
    const size_t start = limit_->limit();
    while (true) {
      auto outcome = attempt();
      EXPECT_TRUE(!outcome.ok() || limit_->limit() > start) << "it was never refused";
      if (!absl::IsResourceExhausted(outcome.status())) return std::move(outcome).value();
      limit_->set_limit(limit_->limit() + 1024);
    }
  };
  std::unique_ptr<Learner> learner =
      when_it_fits([&] { return Learner::Open(folder_, base_, {}, limit_); });
  EXPECT_EQ(limit_->used(MemoryUse::kLearner), IdMap::Bytes(kRows - 1));
  EXPECT_EQ(when_it_fits([&] { return Step(*learner); }).sequence, 2);
  EXPECT_EQ(ReadInNewReplica(100), 4);
  EXPECT_GE(limit_->used(MemoryUse::kLearner),
            IdMap::Bytes(kRows - 1) + kRows * (sizeof(int64_t) + sizeof(float)));

  // Once it has caught up, only the step itself needs room.
  limit_->set_limit(SIZE_MAX);
  EXPECT_FALSE(learner->Learn(RequestFor(100).get(), {}, {1}).ok());
  const size_t idle = limit_->used();
  limit_->set_limit(idle);
  EXPECT_EQ(when_it_fits([&] { return Step(*learner); }).sequence, 3);
  EXPECT_EQ(limit_->used(), idle);
  learner.reset();
  EXPECT_EQ(limit_->used(), 0U);
}

TEST_F(UpdatedModel, AStepPastItsDeadlineReplaysNothing) {
  limit_->set_limit(SIZE_MAX);
  ASSERT_TRUE(IsOk(Publish(Filling(5)).status()));
  const std::unique_ptr<Learner> learner = Learner::Open(folder_, base_, {}, limit_).value();
  const size_t opened = limit_->used();
  EXPECT_TRUE(
      absl::IsDeadlineExceeded(Step(*learner, {.deadline = Context::Clock::now()}).status()));
  EXPECT_EQ(limit_->used(), opened);
}

TEST_F(UpdatedModel, TheBackwardPassStopsInsideOneLongBag) {
  Model model;
  ASSERT_TRUE(IsOk(BuildModel(folder_, {}, model)));
  // The step is cancelled when it reserves its sums, which is just before it computes them.
  std::atomic<bool> cancelled = false;
  std::shared_ptr<MemoryLimit> limit;
  limit = std::make_shared<MemoryLimit>(1024, [&] {
    limit->set_limit(SIZE_MAX);
    cancelled = true;
  });
  Reservation memory(limit, MemoryUse::kLearner);
  ASSERT_TRUE(IsOk(memory.Resize(1024)));
  const EncodedRequest request(
      {.candidates = {1}, .candidate_features = {{"f", {std::vector<int64_t>(100'000, 100)}}}});
  EXPECT_TRUE(absl::IsCancelled(
      Backward(model, request.get(), std::vector<float>{1}, {.cancelled = &cancelled}, memory)
          .status()));
}

}  // namespace
}  // namespace sparch::test
