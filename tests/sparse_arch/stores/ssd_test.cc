#include <fcntl.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <unistd.h>

#include <deque>
#include <latch>

#include "sparse_arch/stores/read_queue.h"
#include "tests/sparse_arch/stores/fixture.h"

namespace sparch::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;

std::string Contents(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// Returns the files whose names have `part`, in order.
std::vector<fs::path> FilesOf(const SsdTable& table, const std::string& part) {
  std::vector<fs::path> files(fs::directory_iterator(table.path), {});
  std::erase_if(files, [&](const fs::path& file) {
    return file.filename().string().find(part) == std::string::npos;
  });
  std::ranges::sort(files);
  return files;
}

TEST(VerifySsd, FindsEveryZeroedRangeAndEveryTruncation) {
  const SsdTable table(400);
  for (const char* name : {".sst", "MANIFEST", "CURRENT"}) {
    const fs::path file = FilesOf(table, name).at(0);
    const std::string whole = Contents(file);
    for (size_t at = 0; at < whole.size(); at += whole.size() - at > 1200 ? 500 : 23) {
      std::string zeroed = whole;
      std::fill_n(&zeroed[at], std::min<size_t>(23, whole.size() - at), 0);
      for (const std::string& damaged : {zeroed, whole.substr(0, at)}) {
        Overwrite(file, damaged);
        const absl::Status status = VerifySsdStore(table.path);
        // The MANIFEST's last records are not needed.
        if (status.ok() && (damaged == whole || name == std::string("MANIFEST"))) {
          EXPECT_TRUE(TestFetch(800).Start(*table.Open()).IsCorrect());
        } else {
          EXPECT_TRUE(Fails(status, StatusCode::kDataLoss, {table.path})) << name << " at " << at;
        }
      }
    }
    fs::remove(file);
    EXPECT_TRUE(Fails(VerifySsdStore(table.path), StatusCode::kDataLoss, {})) << name;
    Overwrite(file, whole);
    ASSERT_TRUE(IsOk(VerifySsdStore(table.path)));
  }
}

TEST(VerifySsd, ReadsEveryFileAndCanBeStopped) {
  const SsdTable table(3000, 16384);
  const std::vector<fs::path> files = FilesOf(table, ".sst");
  ASSERT_EQ(files.size(), 2U);
  ASSERT_TRUE(IsOk(VerifySsdStore(table.path)));

  size_t read = 0;
  const auto stop_inside_a_file = [&](size_t bytes) {
    read += bytes;
    return read > (8 << 20) ? absl::CancelledError("stop") : absl::OkStatus();
  };
  EXPECT_EQ(VerifySsdStore(table.path, stop_inside_a_file), absl::CancelledError("stop"));
  EXPECT_LT(read, fs::file_size(files[0]));

  fs::create_hard_link(files[0], table.path + "/999999.sst");
  EXPECT_TRUE(Fails(VerifySsdStore(table.path), StatusCode::kDataLoss, {"not list 999999.sst"}));
  fs::remove(table.path + "/999999.sst");

  std::fstream(files[0], std::ios::in | std::ios::out).seekp(20 << 20).put(0);
  EXPECT_TRUE(Fails(VerifySsdStore(table.path), StatusCode::kDataLoss, {"checksum mismatch"}));
}

// Opens more tables than the process may have files. The last one keeps no file open, so all of its
// reads are left to the reader threads.
class FewDescriptors : public testing::Test {
 protected:
  static constexpr rlim_t kLimit = 64;

  FewDescriptors() {
    getrlimit(RLIMIT_NOFILE, &usual_);
    const rlimit few{kLimit, usual_.rlim_max};
    setrlimit(RLIMIT_NOFILE, &few);
    while (stores_.size() < kLimit + 1) stores_.push_back(table_.Open());
  }
  ~FewDescriptors() override {
    while (!taken_.empty()) FreeOne();
    setrlimit(RLIMIT_NOFILE, &usual_);
  }

  void TakeAll() {
    for (int file = 0; (file = dup(STDERR_FILENO)) >= 0;) taken_.push_back(file);
  }
  void FreeOne() {
    close(taken_.back());
    taken_.pop_back();
  }
  RowStore& last() const { return *stores_.back(); }

  const SsdTable table_{1000};
  rlimit usual_{};
  std::vector<std::shared_ptr<RowStore>> stores_;
  std::vector<int> taken_;
};

TEST_F(FewDescriptors, TablesLeaveHalfOfThemAndRecoverWhenNoneAreLeft) {
  for (const auto& store : stores_) EXPECT_TRUE(TestFetch(20).Start(*store).IsCorrect());
  TakeAll();
  EXPECT_GT(taken_.size(), kLimit / 4);
  EXPECT_TRUE(TestFetch(20).Start(*stores_[0]).IsCorrect());
  EXPECT_TRUE(Fails(TestFetch(20).Start(last()).Wait(), StatusCode::kUnavailable, {"open files"}));
  // Whichever file is the one too many, that is not damage.
  for (absl::Status status; !(status = VerifySsdStore(table_.path)).ok(); FreeOne()) {
    ASSERT_TRUE(Fails(status, StatusCode::kUnavailable, {"open files"}));
    EXPECT_FALSE(absl::IsDataLoss(OpenSsdStore(table_.path, table_.config).status()));
  }
  EXPECT_TRUE(TestFetch(4).Start(last()).IsCorrect());
}

TEST_F(FewDescriptors, FileThatIsOpenedAgainMustHoldTheSameRows) {
  const fs::path file = FilesOf(table_, ".sst").at(0);
  const std::string bytes = Contents(file);
  fs::remove(file);
  Overwrite(file, Contents(FilesOf(SsdTable(1000, 16), ".sst").at(0)));
  EXPECT_TRUE(Fails(TestFetch(20).Start(last()).Wait(), StatusCode::kDataLoss, {"was replaced"}));
  Overwrite(file, bytes);
  EXPECT_TRUE(TestFetch(20).Start(last()).IsCorrect());
  // Once there is room, the file stays open.
  stores_.erase(stores_.begin());
  EXPECT_TRUE(TestFetch(20).Start(last()).IsCorrect());
  fs::remove(file);
  EXPECT_TRUE(TestFetch(20).Start(last()).IsCorrect());
}

TEST_F(FewDescriptors, OnlineReadsDoNotWaitForBatchReaders) {
  std::latch release(1);
  std::deque<TestFetch> batch;
  while (batch.size() < 20) {
    batch.emplace_back(4, kBatch).on_done = [&] { release.wait(); };
    batch.back().Start(last());
  }
  TestFetch online(100);
  EXPECT_TRUE(online.Start(last()).IsCorrect());
  EXPECT_FALSE(online.ended_at_low_priority);
  release.count_down();
  for (const TestFetch& fetch : batch) {
    EXPECT_TRUE(fetch.IsCorrect());
    EXPECT_TRUE(fetch.ended_at_low_priority);
  }
}

TEST_F(FewDescriptors, ReadersSkipARequestThatHasEnded) {
  TestFetch fetch(2000);
  fetch.context.deadline = Context::Clock::now();
  EXPECT_TRUE(absl::IsDeadlineExceeded(fetch.Start(last()).Wait()));
  EXPECT_EQ(fetch.rows_read(), 0U);
}

TEST(Ssd, BatchFetchReadsThePageCacheOnItsOwnThreadAndYields) {
  const SsdTable table(10'000);
  const int file = open(FilesOf(table, ".sst").at(0).c_str(), O_RDONLY);
  char byte = 0;
  const iovec part{&byte, 1};
  const bool supported =
      pread(file, &byte, 1, 0) == 1 && preadv2(file, &part, 1, 0, RWF_NOWAIT) == 1;
  close(file);
  if (!supported) GTEST_SKIP() << "this file system cannot read without blocking";
  ASSERT_TRUE(IsOk(VerifySsdStore(table.path)));  // This fills the page cache.

  const std::shared_ptr<RowStore> store = table.Open();
  TestFetch batch(20'000, kBatch);
  int yields = 0;
  batch.context.yield = [&] {
    EXPECT_TRUE(TestFetch(10).Start(*store).IsCorrect());
    batch.cancelled = ++yields == 10;
  };
  EXPECT_EQ(batch.Start(*store).completions, 1);
  EXPECT_TRUE(absl::IsCancelled(batch.Wait()));
  EXPECT_LT(batch.rows_read(), 1000U);
}

TEST(ReadQueueTest, JobsTakeTurnsAndStopAtTheirFirstError) {
  static auto* queue = new ReadQueue(1, 0);
  std::latch added(1);
  std::latch ended(2);
  std::string order;
  for (const char name : {'a', 'b'}) {
    Done done = [&](const absl::Status& status) {
      order += status.ok() ? '.' : '!';
      ended.count_down();
    };
    const auto run = [&, name](size_t step) {
      added.wait();
      order += name;
      return step == 3 ? absl::CancelledError() : absl::OkStatus();
    };
    ASSERT_TRUE(IsOk(queue->Add({name == 'a' ? 1000U : 2U, 1, run}, done)));
  }
  added.count_down();
  ended.wait();
  EXPECT_EQ(order, "abab.aa!");
}

}  // namespace
}  // namespace sparch::test
