#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels/cpu/pacer.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/targets.h"
#include "kernels/half.h"
#include "kernels/reference.h"
#include "tests/support/tables.h"

namespace sparch::test {
namespace {

class CpuKernel : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    ASSERT_TRUE(cpu::UseTarget(GetParam()));
    ASSERT_EQ(cpu::ActiveTarget(), GetParam());
  }
};

INSTANTIATE_TEST_SUITE_P(On, CpuKernel, testing::ValuesIn(cpu::Targets()),
                         [](const auto& test) { return test.param; });

// Pools `task` into the middle of wider rows, and checks those and the columns around them.
testing::AssertionResult PoolsRight(PoolTask task, uint32_t shares = 1) {
  constexpr uint32_t kMargin = 3;
  const size_t width = task.table.dim + 2 * kMargin;
  const size_t size = SizeOf(task.output_type);
  std::vector<std::byte> out(task.bags.num_bags * width * size, std::byte{0xFF});
  const Destination destination{out.data(), width * size, kMargin};
  task.destinations = &destination;
  task.num_destinations = 1;
  for (uint32_t share = 0; share < shares; ++share) cpu::Pool({&task, 1}, {share, shares});

  for (uint32_t bag = 0; bag < task.bags.num_bags; ++bag) {
    std::vector<reference::Value> row = reference::PoolBag(task.table, task.bags, bag, task.mean);
    row.insert(row.begin(), kMargin, {std::nan("")});
    row.resize(width, {std::nan("")});
    for (size_t column = 0; column < width; ++column) {
      const double actual =
          reference::ReadElement(out.data(), task.output_type, bag * width + column);
      if (reference::Matches(actual, row[column], task.output_type)) continue;
      return testing::AssertionFailure() << "bag " << bag << ", column " << column << ": " << actual
                                         << ", not " << row[column].exact;
    }
  }
  return testing::AssertionSuccess();
}

TEST_P(CpuKernel, EveryFormatAndDimMatchesTheReference) {
  Random random(1);
  const std::vector<uint32_t> offsets = {0, 1, 1, 4, 21, 54, 55};
  std::vector<int64_t> wide(55);
  std::vector<float> weights(55);
  for (int64_t& id : wide) id = random.Int(-1, 8);
  for (float& weight : weights) weight = random.Float(-2, 2);
  wide[0] = 8;  // the last row, next to the slack
  const std::vector<int32_t> narrow(wide.begin(), wide.end());

  for (const RowFormat format : kFormats) {
    for (uint32_t dim = 1; dim <= 640;
         dim += dim < 80 ? 1 : random.Pick<uint32_t>({16 - dim % 16, 27})) {
      const TestTable table = RandomTable(format, dim, 9, random, random.Pick<size_t>({0, 0, 1}));
      PoolTask task{.table = table.view(),
                    .bags = {wide.data(), offsets.data(), nullptr, 6, 55},
                    .output_type = random.OneIn(2) ? DataType::kFp32 : random.Pick(kOutputTypes),
                    .mean = random.OneIn(2)};
      if (random.OneIn(2))
        task.bags = {narrow.data(), offsets.data(), nullptr, 6, 55, DataType::kInt32};
      if (random.OneIn(2)) task.bags.weights = weights.data();
      ASSERT_TRUE(PoolsRight(task, random.Pick<uint32_t>({1, 1, 4, 9})))
          << "format " << static_cast<int>(format) << ", dim " << dim;
    }
  }
}

// Scales and biases are summed apart. Left to grow, they would cancel and lose ten bits here.
TEST_P(CpuKernel, LongQuantisedBagKeepsItsPrecision) {
  Random random(2);
  TestTable table = RandomTable(RowFormat::kInt8, 16, 2, random);
  const std::array header = {FloatToFp16(0.00787F), FloatToFp16(-0.00787F * 128)};
  for (const size_t row : {0, 1}) {
    std::memcpy(&table.bytes[row * table.stride], header.data(), 4);
    std::fill_n(&table.bytes[row * table.stride + 4], 16, std::byte(row == 0 ? 37 : 219));
  }
  std::vector<int64_t> ids(20'000);
  for (size_t i = 1; i < ids.size(); i += 2) ids[i] = 1;
  const std::array<uint32_t, 2> offsets = {0, 20'000};
  std::array<float, 16> out{};
  const Destination destination{reinterpret_cast<std::byte*>(out.data())};
  const PoolTask task{
      table.view(), {ids.data(), offsets.data(), nullptr, 1, 20'000}, &destination, 1};
  cpu::Pool({&task, 1});
  // Running sums stay below 32, where an fp32 addition is off by at most 2^-20.
  EXPECT_NEAR(out[0], reference::PoolBag(task.table, task.bags, 0, false)[0].exact,
              20'000 * 0x1p-20);
}

// Repeating a bag for many candidates makes it a long one, without changing its sum.
TEST_P(CpuKernel, ALongBagGetsTheSameBitsAsAShortOne) {
  Random random(3);
  const std::vector<uint32_t> offsets = {0, 53, 53, 70};
  std::vector<int64_t> ids(70);
  std::vector<float> weights(70);
  for (int64_t& id : ids) id = random.Int(-1, 8);
  for (float& weight : weights) weight = random.Float(-2, 2);
  for (const RowFormat format : kFormats) {
    for (const uint32_t dim : {200U, 2100U}) {
      const TestTable table = RandomTable(format, dim, 9, random);
      const auto pool = [&, weighted = random.OneIn(2), mean = random.OneIn(2),
                         type = random.Pick(kOutputTypes)](uint32_t repeats) {
        std::vector<std::byte> out((3 + 1) * sizeof(float) * dim);
        const std::array destinations = {Destination{out.data(), sizeof(float) * dim},
                                         Destination{&out[3 * sizeof(float) * dim], 0}};
        const std::array firsts = {0U, repeats, repeats + 1, 2 * repeats + 1};
        const PoolTask task{
            table.view(),
            {ids.data(), offsets.data(), weighted ? weights.data() : nullptr, 3, 70},
            destinations.data(),
            2,
            1,
            firsts.data(),
            type,
            mean};
        cpu::Pool({&task, 1});
        return out;
      };
      EXPECT_EQ(pool(1), pool(cpu::kPieceBytes / 2 / dim + 1))
          << "format " << static_cast<int>(format) << ", dim " << dim;
    }
  }
}

TEST_P(CpuKernel, ItStopsInsideABagAndBetweenBags) {
  Random random(4);
  const TestTable table = RandomTable(RowFormat::kFp32, 4096, 1, random);
  const std::vector<int32_t> ids(100'000);
  const std::array<uint32_t, 2> offsets = {0, 100'000};
  std::vector<std::byte> out(4096 * sizeof(float));
  const Destination destination{out.data()};
  for (const Bags& bags :
       {Bags{ids.data(), offsets.data(), nullptr, 1, 100'000, DataType::kInt32},
        Bags{ids.data(), nullptr, nullptr, 100'000, 100'000, DataType::kInt32}}) {
    const PoolTask task{table.view(), bags, &destination, 1};
    int calls = 0;
    EXPECT_FALSE(cpu::Pool({&task, 1}, {}, [&] { return ++calls < 3; }));
    EXPECT_EQ(calls, 3);
  }
}

TEST_P(CpuKernel, PiecesCoverEveryBag) {
  Random random(5);
  const TestTable table = RandomTable(RowFormat::kFp32, 16, 9, random);
  std::vector<uint32_t> offsets = {0};
  for (const uint32_t length : {3, 70'000, 70'000, 0, 140'000, 1, 2})
    offsets.push_back(offsets.back() + length);
  std::vector<int64_t> ids(offsets.back());
  for (int64_t& id : ids) id = random.Int(0, 8);
  EXPECT_TRUE(
      PoolsRight({table.view(), {ids.data(), offsets.data(), nullptr, 7, offsets.back()}}, 2));
}

// The list of rows runs on from one task into the next, through a window that these overflow.
TEST_P(CpuKernel, TasksGiveTogetherWhatTheyGiveAlone) {
  struct Case {
    TestTable table;
    std::vector<uint32_t> offsets = {0};
    std::vector<int32_t> ids;
    std::vector<int64_t> wide_ids;
    std::vector<float> weights;
    std::vector<float> out;
    Destination destination;
  };
  Random random(6);
  std::vector<Case> cases(20);
  std::vector<PoolTask> tasks;
  for (auto& [table, offsets, ids, wide_ids, weights, out, destination] : cases) {
    const auto dim = random.Pick<uint32_t>({4, 16, 24, 136});
    table = RandomTable(random.Pick(kFormats), dim, random.Pick<int64_t>({9, 700}), random);
    const auto bags = random.Pick<uint32_t>({1, 7, 1100});
    for (uint32_t bag = 0; bag < bags; ++bag) {
      offsets.push_back(offsets.back() + (bags < 1100 ? random.Pick<uint32_t>({0, 500, 1024, 1025})
                                                      : random.Pick<uint32_t>({0, 1, 3})));
    }
    while (ids.size() < offsets.back()) {
      ids.push_back(static_cast<int32_t>(random.Int(-1, 8)));
      weights.push_back(random.Float(-2, 2));
    }
    out.resize(size_t{bags} * dim);
    destination = {reinterpret_cast<std::byte*>(out.data()), dim * sizeof(float)};
    tasks.push_back({table.view(),
                     {ids.data(), offsets.data(), random.OneIn(2) ? weights.data() : nullptr, bags,
                      offsets.back(), DataType::kInt32},
                     &destination,
                     1});
    // With these, a task on a small table is direct.
    wide_ids.assign(ids.begin(), ids.end());
    if (random.OneIn(2)) {
      tasks.back().bags.ids = wide_ids.data();
      tasks.back().bags.id_type = DataType::kInt64;
    }
    ASSERT_TRUE(PoolsRight(tasks.back()));
  }
  for (uint32_t share = 0; share < 3; ++share) cpu::Pool(tasks, {share, 3});
  for (size_t t = 0; t < tasks.size(); ++t) {
    const std::vector<float> together = cases[t].out;
    tasks[t].bags.ids = cases[t].ids.data();
    tasks[t].bags.id_type = DataType::kInt32;
    cpu::Pool({&tasks[t], 1});
    EXPECT_EQ(together, cases[t].out) << "task " << t;
  }
}

TEST_P(CpuKernel, RowAddressesAre64Bit) {
  constexpr int64_t kRow = (int64_t{1} << 32) + 1;
  constexpr size_t kBytes = (kRow + 1) * sizeof(float) + kTableSlack;
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "cannot reserve 16 GiB of addresses";
  auto* rows = static_cast<float*>(memory);
  rows[kRow] = 7;
  rows[INT32_MAX] = 5;
  // There are enough ids to fill a vector.
  const std::vector<int64_t> wide(9, kRow);
  const std::vector<int32_t> narrow(9, INT32_MAX);
  const TableView table{static_cast<std::byte*>(memory), sizeof(float), 1};
  EXPECT_TRUE(PoolsRight({table, {wide.data(), nullptr, nullptr, 9, 9}}));
  EXPECT_TRUE(PoolsRight({table, {narrow.data(), nullptr, nullptr, 9, 9, DataType::kInt32}}));
  munmap(memory, kBytes);
}

template <typename Id>
void CheckScans(DataType type) {
  for (uint32_t count = 1; count <= 40; ++count) {
    std::vector<Id> ids(count, 9);
    const Bags bags{.ids = ids.data(), .num_ids = count, .id_type = type};
    ASSERT_TRUE(cpu::AllInRange(bags, 10));
    ASSERT_TRUE(cpu::AllInRange(bags, int64_t{1} << 40));
    ASSERT_FALSE(cpu::Contains(bags, (int64_t{1} << 32) + 9));
    for (Id& id : ids) {
      for (const Id bad :
           {Id{10}, Id{-1}, std::numeric_limits<Id>::min(), std::numeric_limits<Id>::max()}) {
        id = bad;
        ASSERT_FALSE(cpu::AllInRange(bags, 10));
        ASSERT_TRUE(cpu::Contains(bags, bad));
      }
      id = 9;
    }
  }
}

TEST_P(CpuKernel, ScansFindAStrayIdAnywhere) {
  CheckScans<int32_t>(DataType::kInt32);
  CheckScans<int64_t>(DataType::kInt64);
}

TEST(Shares, CoverEveryBagOnceAndInOrder) {
  Random random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<PoolTask> tasks(random.Int(1, 9));
    for (PoolTask& task : tasks) {
      task = {.table = {.dim = random.Pick<uint32_t>({1, 500})},
              .bags = {.num_bags = random.Pick<uint32_t>({1, 2, 999}),
                       .num_ids = random.Pick<uint32_t>({0, 7, 100'000})},
              .num_destinations = 1};
    }
    const auto count = random.Pick<uint32_t>({1, 2, 3, 64});
    std::pair<const PoolTask*, uint32_t> next(tasks.data(), 0);
    for (uint32_t index = 0; index < count; ++index) {
      const cpu::Part part = cpu::PartOf(tasks, {index, count});
      ASSERT_EQ(std::pair(part.tasks.data(), part.begin_bag), next);
      const std::pair end(&part.tasks.back(), part.end_bag);
      ASSERT_LE(next, end);
      ASSERT_LE(part.end_bag, part.tasks.back().bags.num_bags);
      next = end;
    }
    ASSERT_EQ(next, std::pair(&std::as_const(tasks).back(), tasks.back().bags.num_bags));
  }
}

TEST(Half, ConversionsAreExactAtEveryBoundary) {
  for (const DataType type : {DataType::kFp16, DataType::kBf16}) {
    const auto narrow = type == DataType::kFp16 ? FloatToFp16 : FloatToBf16;
    const auto widen = type == DataType::kFp16 ? Fp16ToFloat : Bf16ToFloat;
    for (uint32_t bits = 0; bits < 0xFFFF; ++bits) {
      const auto half = static_cast<uint16_t>(bits);
      const double exact =
          reference::ReadElement(reinterpret_cast<const std::byte*>(&half), type, 0);
      ASSERT_TRUE(reference::Matches(widen(half), {exact}, DataType::kFp32)) << bits;
      const auto tie = static_cast<float>((exact + widen(static_cast<uint16_t>(bits + 1))) / 2);
      for (const float value :
           {widen(half), tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)}) {
        ASSERT_TRUE(reference::Matches(widen(narrow(value)), {value}, type)) << value;
      }
    }
  }
}

TEST(Reference, RefusesWhatRoundingCannotExplain) {
  EXPECT_TRUE(reference::Matches(1 + 0x1p-23, {1, 0x1p-23}, DataType::kFp32));
  EXPECT_FALSE(reference::Matches(1 + 0x1p-22, {1, 0x1p-23}, DataType::kFp32));
  EXPECT_FALSE(reference::Matches(2050, {2049}, DataType::kFp16));
  EXPECT_FALSE(reference::Matches(std::nan(""), {0, 1}, DataType::kFp32));
}

}  // namespace
}  // namespace sparch::test
