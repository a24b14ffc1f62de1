#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "absl/strings/str_split.h"
#include "base/thread_priority.h"
#include "sparse_arch/stores/redis_store.h"
#include "sparse_arch/stores/ssd_store.h"
#include "tests/support/status.h"
#include "tests/support/temp_dir.h"

namespace sparch::test {

inline constexpr Context::Priority kOnline = Context::Priority::kOnline;
inline constexpr Context::Priority kBatch = Context::Priority::kBatch;

// The tables of these tests are keyed by id. They have the even ids, and each row starts with its
// id.
inline v1::StoreConfig ConfigOf(int64_t rows, size_t row_bytes = 8) {
  v1::StoreConfig config;
  config.set_version("test" + std::to_string(rows));
  config.set_rows(rows);
  config.set_row_bytes(row_bytes);
  config.set_keyed_by_id(true);
  return config;
}

inline void Fill(StoreWriter& writer, const v1::StoreConfig& config) {
  constexpr int64_t kChunk = 500;
  for (int64_t first = 0; first < config.rows(); first += kChunk) {
    std::vector<StoreKey> keys(std::min(kChunk, config.rows() - first));
    std::vector<std::byte> rows(keys.size() * config.row_bytes(), std::byte{1});
    for (int64_t i = 0; i < std::ssize(keys); ++i) {
      keys[i] = {false, 2 * (first + i)};
      std::memcpy(&rows[i * config.row_bytes()], &keys[i].value, sizeof(int64_t));
    }
    ASSERT_TRUE(IsOk(writer.Write(keys, rows)));
  }
  ASSERT_TRUE(IsOk(writer.Finish()));
}

struct SsdTable {
  explicit SsdTable(int64_t rows, size_t row_bytes = 8) : config(ConfigOf(rows, row_bytes)) {
    Fill(*MakeSsdWriter(path, config).value(), config);
  }

  std::shared_ptr<RowStore> Open() const { return OpenSsdStore(path, config).value(); }

  const TempDir folder;
  const std::string path = folder.path() + "/db";
  const v1::StoreConfig config;
};

inline std::vector<std::string> RedisNodes() {
  const char* nodes = std::getenv("SPARCH_TEST_REDIS");
  if (nodes == nullptr) throw std::runtime_error("run this through tests/support/redis_cluster.py");
  return absl::StrSplit(nodes, ',');
}

inline std::shared_ptr<RowStore> RedisTable(int64_t rows,
                                            std::shared_ptr<MemoryLimit> limit = nullptr) {
  v1::StoreConfig config = ConfigOf(rows);
  config.add_redis(RedisNodes()[0]);
  config.set_redis_timeout_ms(60'000);
  Fill(*MakeRedisWriter(config).value(), config);
  return OpenRedisStore(config, std::move(limit)).value();
}

// A fetch of the ids from 0 up. Starting and completing it allocate nothing here.
class TestFetch {
 public:
  explicit TestFetch(size_t count, Context::Priority priority = kOnline)
      : context{.cancelled = &cancelled, .priority = priority},
        keys_(count),
        rows_(count, -1),
        found_(std::make_unique<bool[]>(count)) {
    std::iota(keys_.begin(), keys_.end(), 0);
  }

  TestFetch& Start(RowStore& store) {
    const RowFetch fetch{keys_, RowPart::Bytes(0, 8), reinterpret_cast<std::byte*>(rows_.data()),
                         found_.get()};
    store.Fetch(fetch, context, [this](absl::Status status) {
      status_ = std::move(status);
      ended_at_low_priority = HasLowPriority();
      if (on_done) on_done();
      ++completions;
    });
    return *this;
  }

  const absl::Status& Wait() const {
    while (completions == 0) std::this_thread::sleep_for(std::chrono::microseconds(50));
    return status_;
  }

  testing::AssertionResult IsCorrect() const {
    if (!Wait().ok()) return IsOk(status_);
    for (const int64_t key : keys_) {
      if (found_[key] != (key % 2 == 0) || (found_[key] && rows_[key] != key))
        return testing::AssertionFailure() << "id " << key << " is wrong";
    }
    return testing::AssertionSuccess();
  }

  size_t rows_read() const { return rows_.size() - std::ranges::count(rows_, -1); }

  std::atomic<bool> cancelled = false;
  Context context;
  std::function<void()> on_done;
  std::atomic<int> completions = 0;
  bool ended_at_low_priority = false;

 private:
  std::vector<int64_t> keys_;
  std::vector<int64_t> rows_;
  std::unique_ptr<bool[]> found_;
  absl::Status status_;
};

}  // namespace sparch::test
