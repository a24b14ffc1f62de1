#include <gtest/gtest.h>

#include <numeric>
#include <thread>

#include "sparse_arch/stores/cached_store.h"
#include "sparse_arch/stores/row_cache.h"
#include "tests/support/random.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

// A store whose rows hold their row number, or their negated raw id. It lacks the odd ids.
class Numbers final : public RowStore {
 public:
  void Fetch(const RowFetch& fetch, const Context& /*context*/, Done done) override {
    for (size_t i = 0; i < fetch.keys.size(); ++i) {
      const int64_t row = fetch.found != nullptr ? -fetch.keys[i] : fetch.keys[i];
      std::memcpy(fetch.Out(i), &row, sizeof(row));
      if (fetch.found != nullptr) fetch.found[fetch.Slot(i)] = row % 2 == 0;
    }
    done(failure);
  }

  absl::Status failure;
};

class Cache : public testing::Test {
 protected:
  static constexpr int64_t kRows = 1024;

  // Fetches and checks the rows, and returns the number of cache hits.
  uint64_t Read(int64_t first, size_t count, bool by_id = false) {
    std::vector<int64_t> keys(count);
    std::iota(keys.begin(), keys.end(), first);
    std::vector<int64_t> rows(count);
    const auto found = std::make_unique<bool[]>(count);
    const uint64_t before = cache_->counts().hits;
    EXPECT_EQ(cache_->FetchAndWait({keys, part_, reinterpret_cast<std::byte*>(rows.data()),
                                    by_id ? found.get() : nullptr}),
              store_->failure);
    for (size_t i = 0; i < count; ++i) {
      const bool right = by_id
                             ? found[i] == (keys[i] % 2 == 0) && (!found[i] || rows[i] == -keys[i])
                             : rows[i] == keys[i];
      EXPECT_TRUE(right) << keys[i];
    }
    return cache_->counts().hits - before;
  }

  const RowPart part_ = RowPart::Bytes(0, 8);
  const std::shared_ptr<Numbers> store_ = std::make_shared<Numbers>();
  const std::shared_ptr<RowStore> cache_ =
      WithCache(store_, part_, RowCache::BytesFor(kRows, 8)).value();
};

TEST_F(Cache, ScansDoNotFlushIt) {
  EXPECT_EQ(Read(0, 200), 0U);
  EXPECT_EQ(Read(0, 200), 200U);
  for (int scan = 0; scan < 3; ++scan) EXPECT_LE(Read(1000, 100 * kRows), kRows - 200U);
  EXPECT_EQ(Read(0, 200), 200U);
}

TEST_F(Cache, NewlyHotRowsEvictOldOnes) {
  for (int round = 0; round < 20; ++round) Read(0, 2 * kRows);
  for (int round = 0; round < 20; ++round) Read(-500, 200);
  EXPECT_EQ(Read(-500, 200), 200U);
}

TEST_F(Cache, KeepsIdsRowsAndAbsencesApart) {
  Read(-3, 50);
  EXPECT_EQ(Read(-3, 50, /*by_id=*/true), 0U);
  EXPECT_EQ(Read(-3, 50, /*by_id=*/true), 50U);
  EXPECT_EQ(Read(-3, 50), 50U);
}

TEST_F(Cache, KeepsNothingOfAFailedFetch) {
  store_->failure = absl::UnavailableError("down");
  Read(0, 50);
  EXPECT_EQ(Read(0, 50), 0U);
}

TEST_F(Cache, LongSearchYieldsAndStops) {
  std::vector<int64_t> keys(100'000);
  std::iota(keys.begin(), keys.end(), 0);
  std::vector<int64_t> rows(keys.size());
  std::atomic<bool> cancelled = false;
  const Context context{.cancelled = &cancelled, .yield = [&] { cancelled = true; }};
  EXPECT_TRUE(absl::IsCancelled(Await([&](Done done) {
    cache_->Fetch({keys, part_, reinterpret_cast<std::byte*>(rows.data())}, context,
                  std::move(done));
  })));
  EXPECT_LT(cache_->counts().misses, keys.size() / 10);
}

TEST_F(Cache, ThreadsThatEvictEachOtherGetTheirOwnRows) {
  std::vector<std::jthread> threads(4);
  for (size_t t = 0; t < threads.size(); ++t) {
    threads[t] = std::jthread([this, t] {
      Random random(t);
      for (int i = 0; i < 300; ++i) Read(random.Int(0, 2000), 150, random.OneIn(2));
    });
  }
  threads.clear();
  EXPECT_GT(cache_->counts().hits, 0U);
}

}  // namespace
}  // namespace sparch::test
