// Regression tests for faults that users of similar systems have reported.
#include "base/text.h"
#include "tests/support/backend.h"
#include "tests/support/oracle.h"

#include "tests/support/status.h"

namespace sparch::test {
namespace {

TestTable Constant(RowFormat format, uint32_t dim, float value) {
  return ConstantRows(format, dim, 3, [value](size_t /*row*/) { return value; });
}

// Returns a request in which every candidate looks up row 0 of each feature in `names`.
TestRequest RowZeroOf(std::initializer_list<std::string> names, int32_t candidates = 1) {
  TestRequest request{.candidates = {candidates}};
  for (const std::string& name : names) {
    request.candidate_features.push_back({name, {static_cast<size_t>(candidates), {0}}});
  }
  return request;
}

TEST_P(Conformance, WeightsAreNeverDropped) {
  const TestRequest request{.candidates = {1}, .candidate_features = {{"f", {{1, 2}}, {10, 100}}}};
  Load({R"(collections { name: "c" lookups { feature: "f" table: "t" weighted: true } })",
        {{"t", CountingTable()}}});
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f"), (Matrix{{320, 320, 320, 320}}));
  EXPECT_TRUE(IsInvalid(Run(RowZeroOf({"f"})), {"\"f\"", "has no weights"}));

  Load({R"(collections { name: "c" lookups { feature: "f" table: "t" } })",
        {{"t", CountingTable()}}});
  EXPECT_TRUE(IsInvalid(Run(request), {"\"f\"", "weight 10"}));
}

TEST_P(Conformance, TablesOfMixedTypesKeepTheirColumns) {
  Load({R"(collections { name: "c"
             lookups { feature: "a" table: "a" }
             lookups { feature: "b" table: "b" pooling: MEAN }
             lookups { feature: "c" table: "c" } }
           groups { name: "all" keys: ["a", "b", "c"] })",
        {{"a", Constant(RowFormat::kInt8, 8, 1)},
         {"b", Constant(RowFormat::kFp16, 4, 2)},
         {"c", Constant(RowFormat::kInt8, 16, 3)}}});
  TestRequest request = RowZeroOf({"c", "a", "b"});
  request.outputs = {"all", "a", "b", "c"};
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "all", 4), (Matrix{{1, 1, 2, 3, 3, 3, 3}}));
  EXPECT_EQ(Values(result_, "a"), Matrix{std::vector(8, 1.0)});
  EXPECT_EQ(Values(result_, "b"), Matrix{std::vector(4, 2.0)});
  EXPECT_EQ(Values(result_, "c"), Matrix{std::vector(16, 3.0)});
}

TEST_P(Conformance, RegroupRepeatsKeys) {
  const std::map<std::string, std::pair<Matrix, Matrix>> expected = {
      {"CONCAT", {{{1, 6, 6, 3}}, {{4, 1, 6, 6, 1, 6, 6}}}},
      {"FIRST", {{{1, 3}}, {{4, 1, 1}}}},
      {"LAST", {{{6, 6, 3}}, {{4, 6, 6, 6, 6}}}}};
  for (const auto& [rule, groups] : expected) {
    Load({R"(collections { name: "one"
               lookups { feature: "a" table: "1" }
               lookups { feature: "b" table: "2" }
               lookups { feature: "c" table: "3" } }
             collections { name: "two"
               lookups { feature: "d" table: "4" }
               lookups { feature: "e" table: "4" }
               lookups { feature: "a" table: "6" } }
             groups { name: "x" keys: ["a", "c"] }
             groups { name: "y" keys: ["b"] }
             groups { name: "z" keys: ["d", "a", "a"] }
             duplicate_keys: )" +
              rule,
          {{"1", Constant(RowFormat::kFp32, 1, 1)},
           {"2", Constant(RowFormat::kFp32, 1, 2)},
           {"3", Constant(RowFormat::kFp32, 1, 3)},
           {"4", Constant(RowFormat::kFp32, 1, 4)},
           {"6", Constant(RowFormat::kFp32, 2, 6)}}});
    ASSERT_TRUE(IsOk(Run(RowZeroOf({"a", "b", "c", "d"})))) << rule;
    EXPECT_EQ(result_.outputs.size(), 3U);
    EXPECT_EQ(Values(result_, "x"), groups.first) << rule;
    EXPECT_EQ(Values(result_, "y"), Matrix{{2}}) << rule;
    EXPECT_EQ(Values(result_, "z"), groups.second) << rule;
  }
}

TEST_P(Conformance, RequestOnlyBagsArePooledOnceAndRepeated) {
  std::map<std::pair<uint32_t, uint32_t>, uint32_t> pooled;  // columns, by bags and ids
  Spy([&](const Work& work) {
    for (const PoolTask& task : work.tasks)
      pooled[{task.bags.num_bags, task.bags.num_ids}] += task.table.dim;
  });
  const TestModel model(R"(
      collections { name: "user" request_only: true lookups { feature: "u" table: "t" } }
      collections { name: "again" request_only: true lookups { feature: "u" table: "t" } }
      collections { name: "candidate" lookups { feature: "i" table: "t" } }
      groups { name: "user" keys: ["u"] }
      groups { name: "pair" keys: ["u", "i", "u"] }
      groups { name: "other" keys: ["i", "u"] })",
                        {{"t", CountingTable()}});
  Load(model);
  TestRequest request{.candidates = {1, 0, 700},
                      .request_features = {{"u", {{0, 1}, {4}, {8, 9}}}},
                      .candidate_features = {{"i"}}};
  for (int64_t c = 0; c < 701; ++c) request.candidate_features[0].bags.push_back({c % 10});
  ASSERT_TRUE(RunsCorrectly(model, request));
  EXPECT_EQ(Values(result_, "user", 8), (Matrix{{3}, {5}, {19}}));
  EXPECT_EQ(Values(result_, "pair", 4)[0], (std::vector<double>{3, 3, 1, 3, 3}));
  EXPECT_EQ(Values(result_, "pair", 4)[700], (std::vector<double>{19, 19, 1, 19, 19}));
  EXPECT_EQ(pooled, (decltype(pooled){{{3, 5}, 4}, {{701, 701}, 4}}));
}

TEST_P(Conformance, BadIdsFollowTheTablesRule) {
  const std::vector<std::vector<int64_t>> bags = {
      {9}, {10}, {-1}, {(int64_t{1} << 32) + 1}, {INT64_MAX}, {9, -1}};
  const auto load = [&](const std::string& rule) {
    Load({Cat("tables { name: 't' out_of_range: ", rule, " }",
              "collections { name: 'c' lookups { feature: 'f' table: 't' pooling: MEAN } }"),
          {{"t", CountingTable()}, {"u", CountingTable()}}});
  };
  const std::map<std::string, Matrix> expected = {{"SKIP", {{10}, {0}, {0}, {0}, {0}, {5}}},
                                                  {"ROW_ZERO", {{10}, {1}, {0}, {1}, {1}, {5}}},
                                                  {"MODULO", {{10}, {1}, {10}, {8}, {8}, {10}}}};
  for (const auto& [rule, rows] : expected) {
    load(rule);
    ASSERT_TRUE(IsOk(Run({.candidates = {6}, .candidate_features = {{"f", bags}}})));
    EXPECT_EQ(Values(result_, "f", 4), rows) << rule;
    EXPECT_EQ(result_.stats.features[0].out_of_range, 5U) << rule;
  }
  load("REJECT");
  for (size_t bad = 1; bad < bags.size(); ++bad) {
    EXPECT_TRUE(IsInvalid(Run({.candidates = {2}, .candidate_features = {{"f", {{9}, bags[bad]}}}}),
                          {"\"f\"", Cat("id ", bags[bad].back(), " in bag 1"), "10 rows"}));
    EXPECT_EQ(result_.stats.features[0].out_of_range, 1U);
  }
}

TEST_P(Conformance, QuantisedWeightedBagsAreRightAtEveryLength) {
  Random random(1);
  for (const RowFormat format : kFormats) {
    const TestModel model(
        R"(collections { name: "c" lookups { feature: "f" table: "t" weighted: true } })",
        {{"t", RandomTable(format, 48, 100, random)}});
    Load(model);
    TestFeature feature{"f"};
    for (const size_t length : {0, 1, 3, 31, 32, 33, 1000}) {
      for (int64_t& id : feature.bags.emplace_back(length)) {
        id = random.Int(0, 99);
        feature.weights.push_back(random.Float(-3, 3));
      }
    }
    EXPECT_TRUE(RunsCorrectly(model, {.candidates = {7}, .candidate_features = {feature}}));
  }
}

TEST_P(Conformance, NoCandidatesGiveNoRowsAndNoEmptyWork) {
  size_t columns = 0;
  Spy([&](const Work& work) {
    EXPECT_FALSE(work.tasks.empty());
    for (const PoolTask& task : work.tasks) {
      EXPECT_GT(task.bags.num_bags, 0U);
      columns += task.table.dim;
    }
  });
  Load(SmallRanker());
  TestRequest request = SmallRequest();
  request.candidates = {0};
  request.candidate_features.clear();
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "user", 4), Matrix{{32}});
  EXPECT_EQ(std::pair(result_.Find("pair")->rows, result_.Find("pair")->columns),
            std::pair(0L, 8L));
  EXPECT_EQ(columns, 8U);

  ASSERT_TRUE(IsOk(Run({.candidates = {0}, .outputs = {"pair"}})));
  EXPECT_EQ(std::pair(result_.Find("pair")->rows, result_.Find("pair")->columns),
            std::pair(0L, 8L));
  EXPECT_EQ(columns, 8U);
}

TEST_P(Conformance, OddDimsShareAGroupWithoutPadding) {
  Random random(2);
  for (const RowFormat format : kFormats) {
    std::string lookups;
    std::string keys;
    TestTables tables;
    for (const uint32_t dim : {1, 2, 3, 5, 7, 17, 130}) {
      lookups += Cat("lookups { feature: 'f' table: '", dim, "' }");
      keys += Cat("keys: 'f@", dim, "' ");
      tables.emplace(Cat(dim), RandomTable(format, dim, 5, random));
    }
    const TestModel model(
        Cat("collections { name: 'c' ", lookups, "} groups { name: 'g' ", keys, "}"), tables);
    Load(model);
    EXPECT_TRUE(RunsCorrectly(model, {.candidates = {3},
                                      .candidate_features = {{"f", {{4}, {}, {0, 1, 4}}}},
                                      .output_type = DataType::kFp16}));
    EXPECT_EQ(result_.Find("g")->data.size(), 3U * 165 * 2);
  }
}

TEST_P(Conformance, BadLengthsFailAloneAndNameTheFeature) {
  const TestModel model(R"(collections { name: "c"
                             lookups { feature: "a" table: "t" weighted: true }
                             lookups { feature: "b" table: "t" weighted: true } })",
                        {{"t", CountingTable()}});
  Load(model);
  const TestRequest good{
      .candidates = {3},
      .candidate_features = {{"a", {{1}, {2}, {}}, {2, 2}}, {"b", {{3}, {}, {4, 5}}, {3, 3, 3}}}};
  const auto refused = [&](const std::string& why,
                           const std::function<void(KeyedJagged&)>& damage) {
    EncodedRequest request(good);
    damage(request.candidate_tensor(0));
    EXPECT_TRUE(IsInvalid(Run(request.get()), {"feature \"b\"", why}));
    EXPECT_TRUE(result_.outputs.empty());
    EXPECT_TRUE(RunsCorrectly(model, good));
  };
  const auto with_lengths = [&]<typename T>(const std::string& why, std::vector<T> lengths) {
    refused(why, [&](KeyedJagged& tensor) {
      tensor.lengths = std::as_bytes(std::span(lengths));
      tensor.lengths_type = sizeof(T) == 4 ? DataType::kInt32 : DataType::kInt64;
    });
  };
  const auto cut = [&](const std::string& why, std::span<const std::byte> KeyedJagged::* buffer,
                       size_t bytes) {
    refused(why, [&](KeyedJagged& tensor) {
      tensor.*buffer = (tensor.*buffer).first((tensor.*buffer).size() - bytes);
    });
  };
  with_lengths("negative length -1", std::vector<int32_t>{1, 1, 0, 2, -1, 2});
  with_lengths("add up to 4294967298", std::vector<int32_t>{1, 1, 0, INT32_MAX, INT32_MAX, 2});
  with_lengths("add up to 4294967301", std::vector<int32_t>{1, 1, 0, INT32_MAX, INT32_MAX, 5});
  with_lengths("length 9223372036854775807",
               std::vector<int64_t>{1, 1, 0, INT64_MAX, INT64_MAX, 5});
  with_lengths("add up to 4, but there are 5", std::vector<int32_t>{1, 1, 0, 1, 0, 1});
  with_lengths("there are 7 int32 lengths", std::vector<int32_t>{1, 1, 0, 1, 0, 2, 0});
  cut("4 weights for 5", &KeyedJagged::weights, 4);
  cut("cut inside an element", &KeyedJagged::weights, 1);
  cut("cut inside an element", &KeyedJagged::values, 3);
  cut("cut inside an element", &KeyedJagged::lengths, 2);
}

}  // namespace
}  // namespace sparch::test
