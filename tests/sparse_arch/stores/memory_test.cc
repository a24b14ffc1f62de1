// This file replaces operator new for its test program, in order to make allocations fail.
#include <fcntl.h>
#include <unistd.h>

#include "sparse_arch/executors/executor.h"
#include "sparse_arch/stores/cached_store.h"
#include "tests/sparse_arch/cuda/fixture.h"
#include "tests/sparse_arch/stores/fixture.h"

namespace {

// The allocation that takes this to 0 fails, on whichever thread.
std::atomic<int64_t> allocations_left = 0;

}  // namespace

// These must not be inlined, or the compiler pairs the caller's new with free and warns.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
[[gnu::noinline]] void* operator new(size_t size) {
  if (allocations_left > 0 && !sparch::simulator::RuntimeScope::active()) {
    if (--allocations_left == 0) throw std::bad_alloc();
  }
  return std::malloc(size);
}
[[gnu::noinline]] void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size);
}
[[gnu::noinline]] void operator delete(void* p) noexcept { std::free(p); }
[[gnu::noinline]] void operator delete(void* p, size_t /*size*/) noexcept { std::free(p); }
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace sparch::test {
namespace {

// Makes each allocation of a fetch fail in turn.
void ExpectFailedAllocationsFailOnlyTheFetch(
    const std::shared_ptr<RowStore>& store, const std::function<void()>& prepare = [] {}) {
  ASSERT_TRUE(TestFetch(10).Start(*store).IsCorrect());
  int failures = 0;
  for (int64_t allocation = 1; true; ++allocation) {
    const auto limit = std::make_shared<MemoryLimit>(1 << 20);
    const auto cached = WithCache(store, RowPart::Bytes(0, 8), 4096, limit).value();
    TestFetch fetch(10);
    prepare();
    allocations_left = allocation;
    const absl::Status status = fetch.Start(*cached).Wait();
    const bool reached = allocations_left.exchange(0) <= 0;
    failures += absl::IsResourceExhausted(status) ? 1 : 0;
    ASSERT_TRUE(absl::IsResourceExhausted(status) || fetch.IsCorrect()) << status;
    ASSERT_TRUE(TestFetch(10).Start(*cached).IsCorrect()) << "after allocation " << allocation;
    ASSERT_EQ(fetch.completions, 1);
    ASSERT_EQ(limit->used(), 0U);
    if (!reached) break;
  }
  EXPECT_GT(failures, 3);
}

TEST(FailedAllocation, FailsOnlyItsFetchFromSsd) {
  const SsdTable table(10);
  ExpectFailedAllocationsFailOnlyTheFetch(table.Open());
  ExpectFailedAllocationsFailOnlyTheFetch(table.Open(), [&] {
    for (const auto& entry : std::filesystem::directory_iterator(table.path)) {
      const int file = open(entry.path().c_str(), O_RDONLY);
      posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
      close(file);
    }
  });
}

TEST(FailedAllocation, FailsOnlyItsFetchFromRedis) {
  ExpectFailedAllocationsFailOnlyTheFetch(RedisTable(10));
}

// Makes an allocation fail from when Pool is called until it completes.
class FailingPool final : public Executor {
 public:
  FailingPool(std::shared_ptr<Executor> gpu, int64_t allocation)
      : gpu_(std::move(gpu)), allocation_(allocation) {}

  absl::StatusOr<Table> Load(const TableFile& file) override { return gpu_->Load(file); }

  void Pool(const Work& work, const Context& context, Done done) override {
    Done disarm = [done = std::move(done)](absl::Status status) {
      allocations_left = 0;
      done(std::move(status));
    };
    allocations_left = std::exchange(allocation_, 0);
    gpu_->Pool(work, context, std::move(disarm));
  }

 private:
  const std::shared_ptr<Executor> gpu_;
  int64_t allocation_;
};

TEST_F(SimulatedGpu, FailedAllocationFailsOnlyItsRequest) {
  options_.slot_input_bytes = options_.slot_output_bytes = 16;  // The slot has to grow.
  for (int64_t allocation = 1; true; ++allocation) {
    Close();
    ASSERT_TRUE(IsOk(Open()));
    ASSERT_TRUE(IsOk(LoadOn(std::make_shared<FailingPool>(gpu_.executor, allocation))));
    const absl::Status status = Start().status.get();
    EXPECT_TRUE(IsCorrect(Start()));
    if (absl::IsResourceExhausted(status)) continue;
    EXPECT_TRUE(IsCorrect(pending_[0]));
    EXPECT_GT(allocation, 1);
    break;
  }
}

TEST(StoreMemory, ListOfMissesIsReserved) {
  const SsdTable table(1000);
  const auto limit = std::make_shared<MemoryLimit>(10'000);
  const auto store = WithCache(table.Open(), RowPart::Bytes(0, 8), 1 << 20, limit).value();
  EXPECT_TRUE(Fails(TestFetch(1000).Start(*store).Wait(), absl::StatusCode::kResourceExhausted,
                    {"rows from SSD or Redis"}));
  EXPECT_TRUE(TestFetch(500).Start(*store).IsCorrect());
  EXPECT_TRUE(TestFetch(1000).Start(*store).IsCorrect());
  EXPECT_EQ(limit->used(), 0U);
}

TEST(StoreMemory, RedisReservesOnlyOnePieceOfAFetch) {
  const auto limit = std::make_shared<MemoryLimit>(1 << 20);
  const std::shared_ptr<RowStore> store = RedisTable(10'000, limit);
  EXPECT_TRUE(TestFetch(20'000).Start(*store).IsCorrect());
  limit->set_limit(10'000);
  EXPECT_TRUE(absl::IsResourceExhausted(TestFetch(20'000).Start(*store).Wait()));
  EXPECT_EQ(limit->used(), 0U);
}

}  // namespace
}  // namespace sparch::test
