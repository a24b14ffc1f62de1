#include "sparse_arch/tables/id_map.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <numeric>

#include "sparse_arch/files/config.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/memory/memory_limit.h"
#include "tests/support/status.h"
#include "tests/support/test_model.h"

namespace sparch::test {
namespace {

std::vector<int64_t> Multiples(int64_t first, size_t count, int64_t step = 1) {
  std::vector<int64_t> ids(count);
  for (int64_t& id : ids) id = step * first++;
  return ids;
}

IdMap MapOf(const std::vector<int64_t>& ids) {
  return IdMap::Build(ids, Multiples(0, ids.size()), INT64_MAX).value();
}

TEST(IdMap, TakesWhatThePlannerSaid) {
  for (const size_t count : {0, 1, 100, 28'000, 29'000, 106'496}) {
    for (const int64_t step : {int64_t{1}, int64_t{-1000}, int64_t{1} << 40})
      EXPECT_EQ(MapOf(Multiples(0, count, step)).bytes(), IdMap::Bytes(count)) << count;
  }
}

TEST(IdMap, LoadsInBlocksAndBlamesDamageOnTheFile) {
  TestTable table = CountingTable();
  table.map_ids = Multiples(-5, 140'000, 7);
  for (size_t i = 0; i < table.map_ids.size(); ++i) table.map_rows.push_back(i % 9 == 0 ? 3 : 8);
  const auto write = [&] {
    return TestModel("collections { name: 'c' lookups { feature: 'f' table: 't' } }",
                     {{"t", table}});
  };
  const TestModel model = write();
  const ModelFolder folder = ParseModelFolder(model.path()).value();
  std::vector<std::pair<int64_t, int64_t>> expected(table.map_ids.size());
  std::ranges::transform(table.map_ids, table.map_rows, expected.begin(),
                         [](int64_t id, int64_t row) { return std::pair(id, row); });
  EXPECT_TRUE(folder.LoadIdMap(0).value()->Sorted() == expected);

  // The two entries are in different blocks.
  table.map_ids.back() = 7;
  EXPECT_TRUE(
      IsInvalid(ParseModelFolder(write().path())->LoadIdMap(0).status(), {"id 7 is listed twice"}));

  // Zeros in the middle of the file give wrong entries too.
  v1::ModelConfig config = model.config();
  config.mutable_tables(0)->mutable_id_map()->mutable_ids()->set_checksum(
      ReadChecksum(folder.id_maps[0]->ids).value());
  std::filesystem::remove(model.path() + "/model.pbtxt");
  ASSERT_TRUE(IsOk(WriteConfig(model.path(), config)));
  std::fstream(model.path() + "/tables.safetensors", std::ios::in | std::ios::out).seekp(100'000)
      << std::string(4096, 0);
  EXPECT_TRUE(Fails(ParseModelFolder(model.path())->LoadIdMap(0).status(),
                    absl::StatusCode::kDataLoss, {"checksum"}));
}

TEST(IdMap, ChurnNeverGrowsAFullMap) {
  // This fills both parts as far as a new map ever does.
  constexpr int64_t kIds = 53'248;
  IdMap map = MapOf(Multiples(0, kIds));
  Reservation memory;
  for (int64_t first = 0; first < kIds; first += 512) {
    const std::vector<int64_t> ids = Multiples(kIds + first, 512);
    ASSERT_TRUE(IsOk(map.MakeRoomFor(ids, memory)));
    for (const int64_t id : ids) {
      map.Evict(id - kIds);
      map.Admit(id, id);
    }
  }
  EXPECT_EQ(map.bytes(), IdMap::Bytes(kIds));
  EXPECT_EQ(memory.bytes(), 0U);
  for (int64_t id = 0; id < 2 * kIds; ++id)
    ASSERT_EQ(map.Find(id), id < kIds ? std::nullopt : std::optional(id));
}

TEST(IdMap, GrowsInStepsThatAreReservedBeforehand) {
  constexpr int64_t kIds = 500'000;
  IdMap map = MapOf(Multiples(0, kIds));
  const size_t before = map.bytes();
  const auto limit = std::make_shared<MemoryLimit>(0);
  Reservation memory(limit, MemoryUse::kIdMaps);
  EXPECT_TRUE(IsOk(map.MakeRoomFor(Multiples(kIds, 1), memory)));

  const std::vector<int64_t> ids = Multiples(kIds, kIds / 4);
  limit->set_limit(before);
  EXPECT_TRUE(absl::IsResourceExhausted(map.MakeRoomFor(ids, memory)));
  EXPECT_EQ(map.bytes(), before);

  // A whole copy of the doubled map would not fit.
  limit->set_limit(2 * before - 1);
  int steps = 0;
  ASSERT_TRUE(IsOk(map.MakeRoomFor(ids, memory, [&](absl::FunctionRef<void()> change) {
    change();
    ++steps;
    EXPECT_GT(limit->used(), map.bytes() - before);
    for (int64_t id = 0; id < kIds; id += 101) ASSERT_EQ(map.Find(id), id);
  })));
  EXPECT_GT(steps, 1);
  for (const int64_t id : ids) map.Admit(id, 0);
  EXPECT_EQ(limit->used(), map.bytes() - before);
}

}  // namespace
}  // namespace sparch::test
