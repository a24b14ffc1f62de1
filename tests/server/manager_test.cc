// Versions coming and going in a real repository.
#include "server/models/manager.h"

#include <gtest/gtest.h>

#include <thread>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/text.h"
#include "server/models/reconciler.h"
#include "sparch/devices.h"
#include "sparch/memory.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/config.h"
#include "tests/support/spy_executor.h"
#include "tests/support/status.h"
#include "tests/support/test_model.h"
#include "tests/support/test_request.h"

namespace sparch::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using std::chrono::minutes;
using std::chrono::seconds;

constexpr size_t kTableBytes = size_t{1000} * 4 * sizeof(float);

class Versions : public testing::Test {
 protected:
  Versions() {
    options_.repository = root_.path();
    options_.poll_interval = options_.settle_time = std::chrono::milliseconds(1);
    options_.loader.engine.executor = MakeCpuExecutor(2);
    options_.now = [this] { return now_; };
  }

  std::string Folder(int64_t version, const std::string& name = "m") const {
    return Cat(root_.path(), "/", name, "/", version);
  }
  std::string Tables(int64_t version) const { return Folder(version) + "/tables.safetensors"; }

  // Publishes a model with two tables. One is filled with the version's number. The other is filled
  // with `second`, which by default is that number plus a half.
  void Publish(int64_t version, std::optional<float> second = {},
               const std::string& name = "m") const {
    const auto table = [](float value) {
      return ConstantRows(RowFormat::kFp32, 4, 1000, [=](size_t) { return value; });
    };
    const auto number = static_cast<float>(version);
    const TestModel model(
        "collections { name: 'c' lookups { feature: 'f' table: 'a' } lookups { feature: 'f' table: "
        "'b' } }",
        {{"a", table(number)}, {"b", table(second.value_or(number + 0.5F))}});
    fs::create_directories(Cat(root_.path(), "/", name));
    fs::rename(model.path(), Folder(version, name));
  }

  void Corrupt(int64_t version) const {
    std::fstream file(Tables(version), std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(-1, std::ios::end).put('\x11');
  }

  void DropChecksums(int64_t version) const {
    const std::string path = Folder(version) + "/model.pbtxt";
    v1::ModelConfig config = ParseConfig(ReadText(path, 1 << 20).value()).value();
    for (v1::TableConfig& table : *config.mutable_tables()) table.clear_checksum();
    fs::remove(path);
    ASSERT_TRUE(IsOk(WriteConfig(Folder(version), config)));
  }

  std::string States() const {
    return absl::StrJoin(
        registry_.GetStatus().versions(), ", ", [](std::string* out, const auto& v) {
          *out += Cat(v.model(), v.version(), " ", v1::VersionStatus::State_Name(v.state()));
        });
  }

  // Reconciles on the test's own thread, so that nothing is still happening when it returns.
  std::string Step(bool immediately = true) {
    if (!reconciler_) reconciler_.emplace(options_, registry_, metrics_, outputs_);
    reconciler_->Reconcile(immediately);
    reconciler_->Reconcile(immediately);
    return States();
  }

  size_t Memory() const { return registry_.GetStatus().memory_bytes(); }

  TempDir root_;
  server::Time now_;  // The clock stands still unless a test moves it.
  server::Manager::Options options_;
  server::Metrics metrics_;
  BufferPool outputs_{1 << 20};
  server::Registry registry_;
  std::optional<server::Reconciler> reconciler_;
};

TEST_F(Versions, TheNewestAreKeptAndRemovingOneRollsBack) {
  for (const int version : {1, 2, 10}) Publish(version);
  EXPECT_EQ(Step(), "m10 READY, m2 READY");
  EXPECT_EQ(registry_.Find("m", 0).value()->version, 10);
  EXPECT_EQ(registry_.Find("m", 2).value()->version, 2);
  EXPECT_TRUE(Fails(registry_.Find("m", 1).status(), StatusCode::kNotFound, {"only 10, 2"}));
  Publish(11);
  EXPECT_EQ(Step(), "m11 READY, m10 READY");
  fs::remove_all(Folder(11));
  EXPECT_EQ(Step(), "m10 READY, m2 READY");
  fs::remove_all(root_.path() + "/m");
  EXPECT_EQ(Step(), "");
  EXPECT_EQ(Memory(), 0U);
}

TEST_F(Versions, ABadVersionDisplacesNothingAndLoadsOnceItIsWhole) {
  options_.keep_versions = 1;
  Publish(1);
  Step();
  Publish(2);
  const std::string whole = root_.path() + "/whole";
  fs::copy(Tables(2), whole);
  fs::resize_file(Tables(2), 5000);
  EXPECT_EQ(Step(), "m2 FAILED, m1 READY");
  fs::copy(whole, Tables(2), fs::copy_options::overwrite_existing);
  Corrupt(2);
  fs::remove_all(Folder(1));
  EXPECT_EQ(Step(), "m2 FAILED, m1 READY");
  EXPECT_TRUE(Fails(registry_.Find("m", 2).status(), StatusCode::kNotFound, {"checksum"}));
  fs::rename(whole, Tables(2));
  EXPECT_EQ(Step(), "m2 READY");
}

TEST_F(Versions, FilesAreLeftToSettleAndAnUnreadableRepositoryChangesNothing) {
  options_.settle_time = std::chrono::hours(1);
  Publish(1);
  Step();
  Publish(2);
  EXPECT_EQ(Step(/*immediately=*/false), "m2 WAITING, m1 READY");
  EXPECT_TRUE(Fails(registry_.Find("m", 2).status(), StatusCode::kUnavailable, {"loading"}));
  fs::remove_all(root_.path());
  EXPECT_EQ(Step(), "m2 FAILED, m1 READY");
}

TEST_F(Versions, EachChangeRestartsTheTimeToSettle) {
  options_.settle_time = seconds(10);
  Publish(1);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 WAITING");
  now_ += seconds(9);
  std::ofstream(Folder(1) + "/model.pbtxt", std::ios::app) << "# edited\n";
  EXPECT_TRUE(reconciler_->Reconcile(/*immediately=*/false));
  now_ += seconds(9);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 WAITING");
  now_ += seconds(1);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 READY");
  EXPECT_FALSE(reconciler_->Reconcile(/*immediately=*/false));
}

TEST_F(Versions, AFailedVersionIsRetriedAfterAMinuteAndThenAfterTwo) {
  Publish(1);
  // The files that a signature covers stay the same, so only time brings a retry.
  fs::create_directory(Folder(1) + "/updates");
  Overwrite(Folder(1) + "/updates/1.safetensors", "");
  EXPECT_EQ(Step(), "m1 FAILED");
  now_ += minutes(1);
  EXPECT_EQ(Step(), "m1 FAILED");
  fs::remove_all(Folder(1) + "/updates");
  now_ += minutes(2) - seconds(1);
  EXPECT_EQ(Step(), "m1 FAILED");
  now_ += seconds(1);
  EXPECT_EQ(Step(), "m1 READY");
}

TEST_F(Versions, ASpareComesBackIfItsSuccessorFailsAndIsNotEvictedByTheRetry) {
  options_.loader.memory_budget = 4 * kTableBytes;
  for (const int version : {1, 2}) Publish(version);
  Step();
  std::weak_ptr<const server::ServedModel> spare = registry_.Find("m", 1).value();
  Publish(3);
  // This fault is found only after the tables are loaded.
  fs::create_directory(Folder(3) + "/updates");
  Overwrite(Folder(3) + "/updates/1.safetensors", "");
  EXPECT_EQ(Step(), "m3 FAILED, m2 READY, m1 READY");
  EXPECT_TRUE(spare.expired());
  spare = registry_.Find("m", 1).value();
  now_ += minutes(1);
  EXPECT_EQ(Step(), "m3 FAILED, m2 READY, m1 READY");
  EXPECT_FALSE(spare.expired());
}

TEST_F(Versions, AVersionWhoseHeadDoesNotLoadEvictsNothing) {
  options_.loader.memory_budget = 4 * kTableBytes + 100;
  for (const int version : {1, 2}) Publish(version);
  Step();
  const std::weak_ptr<const server::ServedModel> spare = registry_.Find("m", 1).value();
  Publish(3);
  Overwrite(Folder(3) + "/head.onnx", "not a graph");
  std::ofstream(Folder(3) + "/model.pbtxt", std::ios::app) << "head { file: 'head.onnx' }";
  EXPECT_EQ(Step(), "m3 FAILED, m2 READY, m1 READY");
  EXPECT_TRUE(
      Fails(registry_.Find("m", 3).status(), StatusCode::kNotFound, {"head \"head.onnx\""}));
  EXPECT_FALSE(spare.expired());
}

TEST_F(Versions, UnchangedTablesAreSharedWithOrWithoutChecksums) {
  options_.keep_versions = 3;
  for (const int version : {1, 2, 3}) Publish(version, 77);
  DropChecksums(2);
  EXPECT_EQ(Step(), "m3 READY, m2 READY, m1 READY");
  EXPECT_EQ(Memory(), 4 * kTableBytes);
  // The damage is in the table that it would share.
  Publish(4, 77);
  Corrupt(4);
  EXPECT_EQ(Step(), "m4 FAILED, m3 READY, m2 READY, m1 READY");
}

TEST_F(Versions, AVersionThatCannotFitIsRefusedUnreadWhileTheOldOneServes) {
  options_.loader.memory_budget = 2 * kTableBytes * 10 / 6;
  Publish(1, 77);
  Step();
  Publish(2);
  Corrupt(2);
  EXPECT_EQ(Step(), "m2 NO_ROOM, m1 READY");
  Publish(3, 77);
  EXPECT_EQ(Step(), "m3 READY, m2 NO_ROOM, m1 READY");
  // The way to change a model that is too large to load twice.
  Publish(4);
  for (const int version : {1, 2, 3}) fs::remove_all(Folder(version));
  EXPECT_EQ(Step(), "m4 READY");
}

TEST_F(Versions, ARefusedVersionLoadsOnceTheOneInItsWayIsTakenAway) {
  options_.loader.memory_budget = 3 * kTableBytes;
  Publish(1);
  Step();
  Publish(2);
  EXPECT_EQ(Step(), "m2 NO_ROOM, m1 READY");
  fs::remove_all(Folder(1));
  EXPECT_EQ(Step(), "m2 READY");
  Publish(3);
  EXPECT_EQ(Step(), "m3 NO_ROOM, m2 READY");
  EXPECT_TRUE(IsOk(reconciler_->Unload("m", 2)));
  EXPECT_EQ(Step(), "m3 READY, m2 UNLOADED");
}

TEST_F(Versions, SpareVersionsMakeRoomButNotForACorruptOne) {
  options_.loader.memory_budget = 4 * kTableBytes;
  for (const int version : {1, 2}) Publish(version);
  Step();
  const std::weak_ptr<const server::ServedModel> spare = registry_.Find("m", 1).value();
  Publish(3);
  Corrupt(3);
  EXPECT_EQ(Step(), "m3 FAILED, m2 READY, m1 READY");
  EXPECT_FALSE(spare.expired());
  Publish(4);
  EXPECT_EQ(Step(), "m4 READY, m3 FAILED, m2 READY");
  Publish(7, {}, "n");
  EXPECT_EQ(Step(), "m4 READY, m3 FAILED, m2 NO_ROOM, n7 READY");
  EXPECT_EQ(Memory(), 4 * kTableBytes);
}

TEST_F(Versions, TheOperatorCanRollBackPinAndRestore) {
  options_.keep_versions = 1;
  for (const int version : {1, 2, 3}) Publish(version);
  Step();
  EXPECT_TRUE(IsOk(reconciler_->Unload("m", 3)));
  EXPECT_EQ(Step(), "m3 UNLOADED, m2 READY");
  EXPECT_TRUE(IsOk(reconciler_->Load("m", 1)));
  EXPECT_EQ(Step(), "m3 UNLOADED, m2 READY, m1 READY");
  EXPECT_TRUE(IsOk(reconciler_->Unload("m", 0)));
  Publish(4);
  EXPECT_EQ(Step(), "m4 UNLOADED, m3 UNLOADED, m2 UNLOADED, m1 UNLOADED");
  EXPECT_TRUE(IsOk(reconciler_->Load("m", 0)));
  EXPECT_EQ(Step(), "m4 READY");
  EXPECT_TRUE(Fails(reconciler_->Load("m", 9), StatusCode::kNotFound, {"no version 9"}));
}

TEST_F(Versions, OneGoodModelMakesTheServerReady) {
  std::vector<std::string> serving;
  options_.on_serving = [&](const std::string& name, bool on) {
    serving.push_back((on ? "+" : "-") + name);
  };
  Publish(1);
  Corrupt(1);
  Step();
  EXPECT_TRUE(serving.empty());
  Publish(1, {}, "n");
  Step();
  EXPECT_EQ(serving, (std::vector<std::string>{"+n", "+"}));
  fs::remove_all(Folder(1, "n"));
  Step();
  EXPECT_EQ(serving, (std::vector<std::string>{"+n", "+", "-n", "-"}));
}

TEST_F(Versions, OnlyARepositoryWithNothingAmissIsReadyWithoutAModel) {
  bool ready = false;
  options_.on_serving = [&](const std::string& name, bool on) {
    if (name.empty()) ready = on;
  };
  const std::string model = root_.path() + "/m";
  // Listing it fails, even for root.
  fs::create_symlink("m", model);
  Step();
  EXPECT_FALSE(ready);
  fs::remove(model);
  Step();
  EXPECT_TRUE(ready);
  for (const std::string& misplaced : {model, model + "/latest"}) {
    fs::create_directories(misplaced);
    Overwrite(misplaced + "/model.pbtxt", "");
    Step();
    EXPECT_FALSE(ready) << misplaced;
    fs::remove_all(model);
  }
  Publish(1);
  Step();
  EXPECT_TRUE(ready);
}

TEST_F(Versions, AModelThatCannotBeListedStays) {
  Publish(1);
  Step();
  fs::remove_all(root_.path() + "/m");
  // Listing it fails, even for root.
  fs::create_symlink("m", root_.path() + "/m");
  EXPECT_EQ(Step(), "m1 READY");
}

TEST_F(Versions, OtherFilesDoNotReloadAVersionAndHalfAConfigNeverLoads) {
  Publish(1);
  Step();
  const std::weak_ptr<const server::ServedModel> first = registry_.Find("m", 1).value();
  Overwrite(Folder(1) + "/sync.log", "copied");
  Publish(2);
  const std::string config = ReadText(Folder(2) + "/model.pbtxt", 1 << 20).value();
  for (size_t size = 0; size + 1 < config.size(); ++size)
    ASSERT_FALSE(ParseConfig(config.substr(0, size)).ok()) << size;
  EXPECT_EQ(Step(), "m2 READY, m1 READY");
  EXPECT_FALSE(first.expired());
}

TEST_F(Versions, UnloadSaysSoIfNothingCanTakeOver) {
  for (const int version : {1, 2}) Publish(version);
  Corrupt(1);
  Step();
  EXPECT_TRUE(
      Fails(reconciler_->Unload("m", 2), StatusCode::kDataLoss, {"version 1 cannot take over"}));
}

TEST_F(Versions, AVersionThatBecomesASpareMakesRoomForAnotherModel) {
  options_.loader.memory_budget = 5 * kTableBytes;
  Publish(1, 77);
  Publish(5, {}, "n");
  Step();
  Publish(6, {}, "n");
  EXPECT_EQ(Step(), "m1 READY, n6 NO_ROOM, n5 READY");
  // It has both of the tables of n5.
  Publish(5);
  EXPECT_EQ(Step(), "m5 READY, m1 NO_ROOM, n6 READY, n5 READY");
}

TEST_F(Versions, ARequestHoldsItsVersionAndDoesNotFreeIt) {
  options_.keep_versions = 1;
  Publish(1);
  Step();
  server::ModelHandle held = registry_.Find("m", 0).value();
  const std::weak_ptr<std::byte> rows = held->engine->shards(0)[0].resident.memory;
  Publish(2);
  EXPECT_EQ(Step(), "m2 READY");
  EXPECT_EQ(Memory(), 4 * kTableBytes);
  held = nullptr;
  EXPECT_FALSE(rows.expired());
  Step();
  EXPECT_TRUE(rows.expired());
}

TEST_F(Versions, WhileTheFirstLoadRunsCallersAreToldToRetry) {
  Publish(1);
  std::promise<void> warming;
  std::promise<void> go_on;
  options_.loader.engine.executor =
      std::make_shared<SpyExecutor>(MakeCpuExecutor(), [&](const Work&) {
        warming.set_value();
        go_on.get_future().wait();
      });
  const auto manager = server::Manager::Start(options_, registry_, metrics_, outputs_).value();
  warming.get_future().wait();
  EXPECT_EQ(States(), "m1 LOADING");
  EXPECT_FALSE(registry_.started());
  for (const char* name : {"m", "other"})
    EXPECT_TRUE(Fails(registry_.Find(name, 0).status(), StatusCode::kUnavailable, {"loading"}));
  go_on.set_value();
  EXPECT_TRUE(IsOk(manager->started().get()));
}

TEST_F(Versions, EachResultIsOfOneVersionThroughSwapsUnderLoad) {
  options_.loader.memory_budget = 4 * kTableBytes;
  Publish(1);
  const auto manager = server::Manager::Start(options_, registry_, metrics_, outputs_).value();
  ASSERT_TRUE(IsOk(manager->started().get()));
  const EncodedRequest request({.candidates = {1}, .candidate_features = {{"f", {{999}}}}});
  std::vector<std::jthread> callers(3);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&](const std::stop_token& stop) {
      for (Result result; !stop.stop_requested();
           std::this_thread::sleep_for(std::chrono::microseconds(50))) {
        const server::ModelHandle model = registry_.Find("m", 0).value();
        ASSERT_TRUE(IsOk(model->engine->Run(request.get(), outputs_, result)));
        model->metrics->Record(StatusCode::kOk, {}, &result.stats);
        const auto first = [&](size_t i) {
          return *reinterpret_cast<const float*>(result.outputs[i].data.data());
        };
        ASSERT_EQ(first(0), model->version);
        ASSERT_EQ(first(1), first(0) + 0.5F);
        ASSERT_LE(Memory(), 4 * kTableBytes);
      }
    });
  }
  for (int version = 2; version <= 21; ++version) {
    Publish(version);
    ASSERT_TRUE(IsOk(manager->Load("m", 0).get()));
  }
  EXPECT_EQ(States(), "m21 READY, m20 READY");
}

}  // namespace
}  // namespace sparch::test
