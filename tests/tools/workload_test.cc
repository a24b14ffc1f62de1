#include "tools/model/workload.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

namespace sparch::tools {
namespace {

TEST(Workload, RankingHasItsPublishedSize) {
  const Workload workload = *MakeWorkload("ranking", 1);
  size_t ids = 0;
  size_t floats = 0;
  for (const Workload::Feature& feature : workload.features) {
    const size_t bags = feature.request_only ? 1 : 256;
    ids += bags * static_cast<size_t>(feature.mean_length);
    floats += bags * workload.tables[feature.table].dim;
  }
  EXPECT_EQ(ids, 24'399U);
  EXPECT_EQ(floats, 257U * 1728);
}

TEST(Workload, IdsFollowThePowerLaw) {
  const Workload workload{.tables = {{.rows = 1000}}, .features = {{.fixed_length = true}}};
  std::mt19937_64 random(1);
  std::map<int64_t, int> counts;
  for (const int64_t id : SampleSide(workload, false, 100'000, false, random).ids) ++counts[id];
  EXPECT_GE(counts.begin()->first, 0);
  EXPECT_LT(counts.rbegin()->first, 1000);
  // (1 - 2^-0.05) / (1 - 1001^-0.05) of the draws.
  int most = 0;
  for (const auto& [id, count] : counts) most = std::max(most, count);
  EXPECT_NEAR(most, 11'660, 400);
}

}  // namespace
}  // namespace sparch::tools
