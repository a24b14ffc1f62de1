#include <gtest/gtest.h>

#include <fstream>
#include <sstream>

#include "sparch/memory.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

constexpr size_t kMiB = 1 << 20;

TEST(BufferPool, ReusesABufferOnlyAfterItsLastHold) {
  BufferPool pool(8 * kMiB);
  Lease lease = *pool.Allocate(1000);
  const std::byte* first = lease.bytes().data();
  void* hold = Lease(lease).Detach();
  lease = {};
  EXPECT_NE(pool.Allocate(1000)->bytes().data(), first);
  Lease::Drop(hold);
  EXPECT_EQ(pool.leased_bytes(), 0U);
  EXPECT_EQ(pool.Allocate(900)->bytes().data(), first);
}

TEST(BufferPool, StaysWithinItsCap) {
  size_t held = 0;
  BufferPool pool(4 * kMiB, [&](size_t bytes) {
    held += bytes;
    EXPECT_LE(held, 4 * kMiB);
    const Memory pages = *AllocatePages(bytes);
    return Memory(pages.get(), [&held, pages, bytes](std::byte* /*data*/) { held -= bytes; });
  });
  Lease lease = *pool.Allocate(3 * kMiB);
  EXPECT_TRUE(Fails(pool.Allocate(2 * kMiB).status(), absl::StatusCode::kResourceExhausted,
                    {"2.0 MiB", "4.0 MiB"}));
  lease = {};
  EXPECT_TRUE(IsOk(pool.Allocate(2 * kMiB).status()));
  EXPECT_TRUE(IsOk(pool.Allocate(4 * kMiB).status()));
  EXPECT_FALSE(pool.Allocate(4 * kMiB + 1).ok());
  EXPECT_FALSE(pool.Allocate(SIZE_MAX).ok());
}

TEST(BufferPool, FailedSourceLeavesNothingLeased) {
  BufferPool pool(kMiB, [](size_t /*bytes*/) { return absl::InternalError("no"); });
  EXPECT_FALSE(pool.Allocate(10).ok());
  EXPECT_EQ(pool.leased_bytes(), 0U);
}

TEST(BufferPool, FreesOnlyWhatHasStayedIdleBetweenTwoSweeps) {
  BufferPool pool(8 * kMiB);
  for (const size_t size : {kMiB, 2 * kMiB}) pool.Allocate(size).IgnoreError();
  pool.FreeUnused();
  pool.Allocate(kMiB).IgnoreError();
  pool.FreeUnused();
  EXPECT_EQ(pool.idle_bytes(), kMiB);
}

TEST(Pages, AskForHugePages) {
  if (!std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"))
    GTEST_SKIP() << "no huge pages";
  const Memory memory = *AllocatePages(5 * kMiB);
  const auto start = reinterpret_cast<uintptr_t>(memory.get());
  EXPECT_EQ(start % (2 * kMiB), 0U);

  std::ostringstream range;
  range << std::hex << start << '-' << start + 4 * kMiB;
  std::ifstream maps("/proc/self/smaps");
  std::string line;
  for (const std::string& prefix : {range.str(), std::string("VmFlags:")}) {
    while (std::getline(maps, line) && !line.starts_with(prefix)) {
    }
  }
  EXPECT_NE(line.find(" hg"), std::string::npos) << line;
}

}  // namespace
}  // namespace sparch::test
