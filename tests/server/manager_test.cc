// Versions coming and going in a real repository.
#include "server/models/manager.h"

#include <gtest/gtest.h>

#include <thread>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/text.h"
#include "server/models/follower.h"
#include "server/models/reconciler.h"
#include "sparch/devices.h"
#include "sparch/memory.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/updates/update_log.h"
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

// Blocks the threads that pass it while it is closed.
class Barrier {
 public:
  void Close() { closed_ = true; }
  void Open() {
    closed_ = false;
    closed_.notify_all();
  }
  void Pass() {
    ++waiting_;
    closed_.wait(true);
    --waiting_;
  }
  size_t waiting() const { return waiting_; }

 private:
  std::atomic<bool> closed_ = false;
  std::atomic<size_t> waiting_ = 0;
};

// A device of `bytes` that shows each table's first value to `on_load` after it has allocated it.
class LoadSpy final : public Executor {
 public:
  explicit LoadSpy(std::function<void(float)> on_load, size_t bytes = SIZE_MAX)
      : on_load_(std::move(on_load)), free_(bytes) {}

  absl::StatusOr<size_t> FreeBytes() override { return free_.load(); }
  absl::StatusOr<Table> Load(const TableFile& file) override {
    absl::StatusOr<Table> table = cpu_->Load(file);
    if (!table.ok()) return table;
    free_ -= table->bytes;
    on_load_(*reinterpret_cast<const float*>(table->memory.get()));
    return table;
  }
  void Pool(const Work& work, const Context& context, Done done) override {
    cpu_->Pool(work, context, std::move(done));
  }
  absl::StatusOr<Write> StageRows(const Table& table, std::span<const int64_t> rows,
                                  const TableView& values) override {
    if (!can_stage) throw std::bad_alloc();
    return cpu_->StageRows(table, rows, values);
  }

  std::atomic<bool> can_stage = true;

 private:
  const std::shared_ptr<Executor> cpu_ = MakeCpuExecutor();
  const std::function<void(float)> on_load_;
  std::atomic<size_t> free_;
};

// Versions from this number on are slow to load. See Versions::SlowDevice.
constexpr int kSlow = 100;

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

  void TearDown() override { slow_.Open(); }

  // The loads of versions from kSlow on stop at their first table until `slow_` is opened.
  std::shared_ptr<Executor> SlowDevice(size_t bytes = SIZE_MAX) {
    slow_.Close();
    return std::make_shared<LoadSpy>(
        [this](float value) {
          if (value >= kSlow) slow_.Pass();
        },
        bytes);
  }

  // Runs the reconciler, if there is one, on the test's own thread until `done` returns true.
  bool RunUntil(const std::function<bool()>& done) {
    for (const auto end = std::chrono::steady_clock::now() + minutes(1);
         std::chrono::steady_clock::now() < end;
         std::this_thread::sleep_for(std::chrono::microseconds(100))) {
      if (reconciler_) reconciler_->Advance();
      if (done()) return true;
    }
    ADD_FAILURE() << "it is stuck at " << States();
    return false;
  }
  bool RunUntil(const std::string& states) {
    return RunUntil([&] { return States() == states; });
  }

  // Polls until nothing is still happening. The first call is the start, which is always immediate.
  std::string Step(bool immediately = true) {
    if (!reconciler_) reconciler_.emplace(options_, registry_, metrics_, outputs_, [] {});
    RunUntil([this] { return reconciler_->start().has_value(); });
    for (int poll = 0; poll < 3; ++poll) {
      reconciler_->Poll(immediately);
      RunUntil([this] { return !reconciler_->busy(); });
      reconciler_->Advance();
    }
    return States();
  }

  absl::Status Call(decltype(&server::Reconciler::Load) command, const std::string& name,
                    int64_t version) {
    std::promise<absl::Status> reply;
    std::future<absl::Status> outcome = reply.get_future();
    (*reconciler_.*command)(name, version, std::move(reply));
    const auto replied = [&] { return outcome.wait_for(seconds(0)) == std::future_status::ready; };
    return RunUntil(replied) ? outcome.get() : absl::DeadlineExceededError("no reply");
  }
  absl::Status Load(const std::string& name, int64_t version) {
    return Call(&server::Reconciler::Load, name, version);
  }
  absl::Status Unload(const std::string& name, int64_t version) {
    return Call(&server::Reconciler::Unload, name, version);
  }

  // Publishes version 1 of a model whose one table is mutable.
  void PublishMutable(const std::string& name) const {
    const TestModel model(
        "tables { name: 't' mutable: true } "
        "collections { name: 'c' lookups { feature: 'f' table: 't' } }",
        {{"t", CountingTable()}});
    fs::create_directories(Cat(root_.path(), "/", name));
    fs::rename(model.path(), Folder(1, name));
  }

  void PublishRow(const std::string& name) const {
    const ModelFolder folder = ParseModelFolder(Folder(1, name)).value();
    const TableUpdate change{.rows = {0}, .weights = std::vector<std::byte>(4 * sizeof(float))};
    ASSERT_TRUE(IsOk(PublishUpdate(folder, BaseFingerprint(folder).value(), {{change}}).status()));
  }

  v1::UpdateStatus Updates(const std::string& name) const {
    return registry_.Find(name, 0).value()->follower->status();
  }

  // Gives a file a new inode and a new time.
  static void Replace(const std::string& path) {
    fs::copy(path, path + ".new");
    fs::rename(path + ".new", path);
  }

  size_t Memory() const { return registry_.GetStatus().memory_bytes(); }

  TempDir root_;
  Barrier slow_;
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
  Step();
  Publish(1);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 WAITING");
  now_ += seconds(9);
  std::ofstream(Folder(1) + "/model.pbtxt", std::ios::app) << "# edited\n";
  reconciler_->Poll(/*immediately=*/false);
  EXPECT_TRUE(reconciler_->poll_soon());
  now_ += seconds(9);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 WAITING");
  now_ += seconds(1);
  EXPECT_EQ(Step(/*immediately=*/false), "m1 READY");
  EXPECT_FALSE(reconciler_->poll_soon());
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
  EXPECT_TRUE(IsOk(Unload("m", 2)));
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
  EXPECT_TRUE(IsOk(Unload("m", 3)));
  EXPECT_EQ(Step(), "m3 UNLOADED, m2 READY");
  EXPECT_TRUE(IsOk(Load("m", 1)));
  EXPECT_EQ(Step(), "m3 UNLOADED, m2 READY, m1 READY");
  EXPECT_TRUE(IsOk(Unload("m", 0)));
  Publish(4);
  EXPECT_EQ(Step(), "m4 UNLOADED, m3 UNLOADED, m2 UNLOADED, m1 UNLOADED");
  EXPECT_TRUE(IsOk(Load("m", 0)));
  EXPECT_EQ(Step(), "m4 READY");
  EXPECT_TRUE(Fails(Load("m", 9), StatusCode::kNotFound, {"no version 9"}));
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

TEST_F(Versions, ARepositoryThatLosesEveryModelIsNotReadyUntilOneIsBack) {
  std::vector<bool> ready;
  options_.on_serving = [&](const std::string& name, bool on) {
    if (name.empty()) ready.push_back(on);
  };
  Publish(1);
  Step();
  fs::rename(root_.path() + "/m", root_.path() + "/.m");
  EXPECT_EQ(Step(), "");
  EXPECT_EQ(ready, (std::vector{true, false}));
  fs::rename(root_.path() + "/.m", root_.path() + "/m");
  EXPECT_EQ(Step(), "m1 READY");
  EXPECT_EQ(ready, (std::vector{true, false, true}));
}

TEST_F(Versions, FilesWithTheSameBytesAreNotLoadedAgain) {
  for (const int version : {1, 2}) Publish(version);
  DropChecksums(2);
  Step();
  const std::vector<server::ModelHandle> before = registry_.List();
  for (const int version : {1, 2}) fs::permissions(Tables(version), fs::perms::owner_all);
  Step();
  for (const int version : {1, 2}) {
    Replace(Tables(version));
    Replace(Folder(version) + "/model.pbtxt");
  }
  EXPECT_EQ(Step(), "m2 READY, m1 READY");
  EXPECT_EQ(registry_.List(), before);
  // Other bytes are damage where the config has checksums, and new rows where it has none.
  for (const int version : {1, 2}) {
    Corrupt(version);
    Replace(Tables(version));
  }
  EXPECT_EQ(Step(), "m2 READY, m1 READY");
  EXPECT_NE(registry_.List()[0], before[0]);
  EXPECT_EQ(registry_.List()[1], before[1]);
  EXPECT_NE(registry_.GetStatus().versions(1).reason().find("checksum"), std::string::npos);
}

TEST_F(Versions, TheSameBytesAreLoadedAgainIfTheirUpdatesWereReplaced) {
  PublishMutable("m");
  PublishRow("m");
  Step();
  const std::weak_ptr<const server::ServedModel> first = registry_.Find("m", 1).value();
  Replace(Tables(1));
  Step();
  EXPECT_FALSE(first.expired());
  fs::remove_all(Folder(1) + "/updates");
  Replace(Tables(1));
  Step();
  EXPECT_TRUE(first.expired());
  EXPECT_EQ(Updates("m").sequence(), 0);
}

TEST_F(Versions, AVersionWithADamagedIdMapEvictsNothing) {
  options_.loader.memory_budget = 4 * kTableBytes;
  for (const int version : {1, 2}) Publish(version);
  Step();
  const std::weak_ptr<const server::ServedModel> spare = registry_.Find("m", 1).value();
  TestTable table = CountingTable();
  table.map_ids = {7};
  table.map_rows = {0};
  const TestModel model("collections { name: 'c' lookups { feature: 'f' table: 't' } }",
                        {{"t", table}});
  v1::ModelConfig config = model.config();
  config.mutable_tables(0)->mutable_id_map()->mutable_ids()->set_checksum(std::string(32, '0'));
  fs::remove(model.path() + "/model.pbtxt");
  ASSERT_TRUE(IsOk(WriteConfig(model.path(), config)));
  fs::rename(model.path(), Folder(3));
  EXPECT_EQ(Step(), "m3 FAILED, m2 READY, m1 READY");
  EXPECT_FALSE(spare.expired());
}

TEST_F(Versions, OtherModelsLoadAndUnloadWhileOneLoadsSlowly) {
  options_.loader.engine.executor = SlowDevice();
  Publish(1);
  Step();
  Publish(kSlow, {}, "a");
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() == 1; });
  EXPECT_TRUE(IsOk(Unload("m", 0)));
  Publish(2, {}, "n");
  reconciler_->Poll(/*immediately=*/true);
  RunUntil("a100 LOADING, m1 UNLOADED, n2 READY");
  EXPECT_TRUE(IsOk(Load("m", 0)));
  slow_.Open();
  EXPECT_EQ(Step(), "a100 READY, m1 READY, n2 READY");
}

TEST_F(Versions, UnloadingAModelCancelsItsLoad) {
  options_.loader.engine.executor = SlowDevice();
  Step();
  Publish(kSlow);
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() == 1; });
  bool served = false;
  options_.on_serving = [&](const std::string& name, bool on) { served |= on && name == "m"; };
  reconciler_->Unload("m", 0, {});
  slow_.Open();
  EXPECT_EQ(Step(), "m100 UNLOADED");
  EXPECT_FALSE(served);
  EXPECT_EQ(Memory(), 0U);
  options_.on_serving = nullptr;
  EXPECT_TRUE(IsOk(Load("m", 0)));
}

TEST_F(Versions, OverlappingLoadsShareTheBudgetAndReportItBeforeTheyTakeIt) {
  options_.loader.engine.executor = SlowDevice();
  options_.loader.memory_budget = 5 * kTableBytes;
  std::vector<size_t> tables;
  options_.on_memory = [&](size_t bytes) { tables.push_back(bytes / kTableBytes); };
  Step();
  for (const int i : {0, 1}) Publish(kSlow + i, {}, Cat("a", i, "-"));
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() == 2; });
  EXPECT_EQ(tables, (std::vector<size_t>{2, 4}));
  // This one waits for room, and gets it when one of the others is cancelled.
  Publish(1);
  reconciler_->Poll(/*immediately=*/true);
  int turns = 0;
  RunUntil([&] { return ++turns == 200; });
  EXPECT_EQ(States(), "a0-100 LOADING, a1-101 LOADING, m1 LOADING");
  reconciler_->Unload("a1-", 0, {});
  slow_.Open();
  EXPECT_EQ(Step(), "a0-100 READY, a1-101 UNLOADED, m1 READY");
  EXPECT_TRUE(IsOk(Unload("m", 0)));
  EXPECT_EQ(tables, (std::vector<size_t>{2, 4, 2, 4, 2}));
}

TEST_F(Versions, OverlappingLoadsEndUpSharingTheirTables) {
  options_.loader.engine.executor = SlowDevice();
  options_.loader.memory_budget = 4 * kTableBytes;
  Step();
  // Two fit side by side, and the third only by sharing.
  for (const char* name : {"a", "b", "c"}) Publish(kSlow, {}, name);
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() == 2; });
  slow_.Open();
  RunUntil("a100 READY, b100 READY, c100 READY");
  EXPECT_EQ(Memory(), 2 * kTableBytes);
}

TEST_F(Versions, ALoadDoesNotLeaveTheGpuBecauseAnotherIsUnderWay) {
  options_.loader.engine.gpus = {SlowDevice(kTableBytes * 5 / 2)};
  Step();
  Publish(kSlow, {}, "a");
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() == 1; });
  Publish(kSlow, {}, "b");
  reconciler_->Poll(/*immediately=*/true);
  int turns = 0;
  RunUntil([&] { return ++turns == 200; });
  slow_.Open();
  EXPECT_EQ(Step(), "a100 READY, b100 READY");
  EXPECT_EQ(Memory(), 0U);
}

TEST_F(Versions, OnlySoManyLoadAtOnceAndThoseThatWaitCanBeUnloaded) {
  options_.loader.engine.executor = SlowDevice();
  Step();
  constexpr size_t kModels = 3 * server::Reconciler::kMaxLoads;
  for (size_t i = 0; i < kModels; ++i) Publish(kSlow, {}, Cat("m", kSlow + i));
  reconciler_->Poll(/*immediately=*/true);
  RunUntil([this] { return slow_.waiting() >= server::Reconciler::kMaxLoads; });
  EXPECT_TRUE(IsOk(Unload(Cat("m", kSlow + kModels - 1), 0)));
  EXPECT_EQ(slow_.waiting(), server::Reconciler::kMaxLoads);
  slow_.Open();
  Step();
  EXPECT_EQ(registry_.List().size(), kModels - 1);
}

TEST_F(Versions, AtTheStartNoSpareTakesTheRoomOfADefaultVersion) {
  options_.loader.engine.executor = SlowDevice();
  for (const int version : {1, 2}) Publish(version);
  Publish(kSlow, {}, "n");
  reconciler_.emplace(options_, registry_, metrics_, outputs_, [] {});
  RunUntil("m2 READY, n100 LOADING");
  EXPECT_FALSE(registry_.started());
  slow_.Open();
  RunUntil([this] { return registry_.started(); });
  EXPECT_EQ(States(), "m2 READY, m1 READY, n100 READY");
}

TEST_F(Versions, AFailedAllocationFailsOneLoadWhichIsSoonRetried) {
  std::atomic<bool> short_of_memory = true;
  options_.loader.engine.executor = std::make_shared<LoadSpy>([&](float value) {
    if (value == 2 && short_of_memory) throw std::bad_alloc();
  });
  Publish(1);
  Publish(2, {}, "n");
  EXPECT_EQ(Step(), "m1 READY, n2 NO_ROOM");
  EXPECT_EQ(Memory(), 2 * kTableBytes);
  short_of_memory = false;
  now_ += minutes(1);
  EXPECT_EQ(Step(), "m1 READY, n2 READY");
}

TEST_F(Versions, ARetryAfterAPassingShortageMayEvictASpareAgain) {
  std::atomic<bool> short_of_memory = true;
  options_.loader.memory_budget = 4 * kTableBytes;
  options_.loader.engine.executor = std::make_shared<LoadSpy>([&](float value) {
    if (value == 3 && short_of_memory) throw std::bad_alloc();
  });
  Publish(1);
  Publish(2);
  Step();
  Publish(3);
  Step();
  EXPECT_EQ(Step(), "m3 NO_ROOM, m2 READY, m1 READY");
  short_of_memory = false;
  now_ += minutes(1);
  EXPECT_EQ(Step(), "m3 READY, m2 READY");
}

TEST_F(Versions, ALongRequestHoldsUpOnlyItsOwnModelsUpdateAndTheStatusSaysSo) {
  for (const char* name : {"a", "b"}) PublishMutable(name);
  options_.loader.engine.executor =
      std::make_shared<SpyExecutor>(MakeCpuExecutor(), [this](const Work&) { slow_.Pass(); });
  const auto manager = server::Manager::Start(options_, registry_, metrics_, outputs_).value();
  ASSERT_TRUE(IsOk(manager->started().get()));
  slow_.Close();
  const std::jthread caller([this] {
    const EncodedRequest request({.candidates = {1}, .candidate_features = {{"f", {{0}}}}});
    Result result;
    EXPECT_TRUE(IsOk(registry_.Find("a", 0).value()->engine->Run(request.get(), outputs_, result)));
  });
  RunUntil([this] { return slow_.waiting() == 1; });
  PublishRow("a");
  RunUntil([this] { return Updates("a").blocked() == "requests"; });
  PublishRow("b");
  RunUntil([this] { return Updates("b").sequence() == 1; });
  EXPECT_EQ(Updates("a").reason(), "update 1 waits for running requests, or for an id map to grow");
  slow_.Open();
  RunUntil([this] { return Updates("a").sequence() == 1; });
  EXPECT_EQ(Updates("a").blocked(), "");
}

TEST_F(Versions, AnUpdateThatRunsOutOfMemoryShowsAndIsRetried) {
  PublishMutable("m");
  const auto device = std::make_shared<LoadSpy>([](float) {});
  options_.loader.engine.executor = device;
  const auto manager = server::Manager::Start(options_, registry_, metrics_, outputs_).value();
  ASSERT_TRUE(IsOk(manager->started().get()));
  device->can_stage = false;
  PublishRow("m");
  RunUntil([this] { return Updates("m").blocked() == "error"; });
  EXPECT_NE(Updates("m").reason().find("out of memory"), std::string::npos);
  device->can_stage = true;
  RunUntil([this] { return Updates("m").sequence() == 1; });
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
  EXPECT_TRUE(Fails(Unload("m", 2), StatusCode::kDataLoss, {"version 1 cannot take over"}));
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
