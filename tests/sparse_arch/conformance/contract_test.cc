// Tests the documented rules one by one, against explicit expected values.
#include <cmath>
#include <cstring>
#include <limits>

#include "tests/support/backend.h"
#include "tests/support/oracle.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

TestModel OneLookup(const std::string& fields, TestTable table = CountingTable()) {
  return {
      "tables { name: 't' out_of_range: SKIP } collections { name: 'c' lookups { feature: 'f' "
      "table: 't' " +
          fields + "} }",
      {{"t", std::move(table)}}};
}

std::vector<std::string_view> Names(const Result& result) {
  std::vector<std::string_view> names;
  names.reserve(result.outputs.size());
  for (const Tensor& tensor : result.outputs) names.push_back(tensor.name);
  return names;
}

TEST_P(Conformance, MeanDividesByLengthEvenWhenWeighted) {
  Load(OneLookup("pooling: MEAN weighted: true"));
  ASSERT_TRUE(
      IsOk(Run({.candidates = {2}, .candidate_features = {{"f", {{1, 2}, {}}, {10, 100}}}})));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{160}, {0}}));
}

TEST_P(Conformance, PaddingIsDroppedBeforeTheDefaultIdApplies) {
  Load(OneLookup("pooling: MEAN weighted: true padding_id: -5 default_id: 6"));
  ASSERT_TRUE(
      IsOk(Run({.candidates = {4},
                .candidate_features = {{"f", {{-5, 3, -5}, {-5}, {}, {99}}, {9, 2, 9, 9, 9}}}})));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{8}, {7}, {7}, {0}}));
  EXPECT_EQ(result_.stats.features[0].out_of_range, 1U);
}

TEST_P(Conformance, SequenceHasARowPerIdAndLengths) {
  Load(OneLookup("pooling: NONE padding_id: 0"));
  ASSERT_TRUE(
      IsOk(Run({.candidates = {3}, .candidate_features = {{"f", {{4, 0, 99}, {0}, {2}}}}})));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{5}, {0}, {3}}));
  EXPECT_EQ(Values(result_, "f.lengths"), (Matrix{{2, 0, 1}}));
}

TEST_P(Conformance, MaxLengthKeepsAnEndAndDoesNotCountPadding) {
  const TestRequest request{.candidates = {2},
                            .candidate_features = {{"f", {{1, 0, 2, 3, 0, 8, 0}, {5}}}}};
  Load(OneLookup("max_length: 2 padding_id: 0"));
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{5}, {6}}));
  Load(OneLookup("max_length: 2 padding_id: 0 keep: KEEP_LAST"));
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{13}, {6}}));
}

TEST_P(Conformance, PaddedSequenceEndsInZeros) {
  Load(OneLookup("pooling: NONE max_length: 3 keep: KEEP_LAST padded: true"));
  ASSERT_TRUE(
      IsOk(Run({.candidates = {3}, .candidate_features = {{"f", {{0, 1, 2, 3}, {}, {8}}}}})));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{2, 3, 4}, {0, 0, 0}, {9, 0, 0}}));
  EXPECT_EQ(Values(result_, "f.lengths"), (Matrix{{3, 0, 1}}));
}

TEST_P(Conformance, PositionWeightsReplaceTheRequests) {
  Load(
      {R"(collections { name: "c" lookups { feature: "f" table: "t" position_weights { tensor: "p" } } })",
       {{"t", CountingTable()}},
       {{"p", {10, 100}}}});
  ASSERT_TRUE(
      IsOk(Run({.candidates = {2}, .candidate_features = {{"f", {{1, 2}, {4}}, {7, 7, 7}}}})));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{320}, {50}}));
  EXPECT_TRUE(IsInvalid(Run({.candidates = {1}, .candidate_features = {{"f", {{1, 2, 3}}}}}),
                        {"\"f\"", "3 ids", "2 position weights"}));
}

TEST_P(Conformance, RawIdsGoThroughTheMap) {
  TestTable table = CountingTable();
  table.map_ids = {int64_t{1} << 60, -1};
  table.map_rows = {3, 6};
  const std::string lookup = "collections { name: 'c' lookups { feature: 'f' table: 't' } }";
  const TestRequest request{.candidates = {3},
                            .candidate_features = {{"f", {{int64_t{1} << 60}, {-1}, {3}}}}};
  Load({"tables { name: 't' id_map { unknown_row: 9 } }" + lookup, {{"t", table}}});
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f", 4), (Matrix{{4}, {7}, {10}}));
  EXPECT_EQ(result_.stats.features[0].out_of_range, 1U);
  Load({lookup, {{"t", table}}});
  EXPECT_TRUE(IsInvalid(Run(request), {"\"f\"", "id 3 in bag 2 is not in the id map"}));
}

TEST_P(Conformance, DamagedRowFailsItsChecksum) {
  const TestModel model = OneLookup("");
  std::fstream(model.path() + "/tables.safetensors").seekp(-1, std::ios::end).put(1);
  EXPECT_TRUE(Fails(Engine::Load(model.path(), {.executor = executor_}).status(),
                    absl::StatusCode::kDataLoss, {"table \"t\"", "checksum"}));
}

TEST_P(Conformance, GroupedSequencesMustAgree) {
  Load({R"(collections { name: "user" request_only: true
             lookups { feature: "a" table: "t" pooling: NONE }
             lookups { feature: "b" table: "t" pooling: NONE }
             lookups { feature: "lone" table: "t" pooling: NONE }
             lookups { feature: "unused" table: "t" } }
           groups { name: "ab" keys: ["a", "b"] })",
        {{"t", CountingTable()}}});
  TestRequest request{
      .candidates = {5, 7},
      .request_features = {{"a", {{0, 1}, {2}}}, {"b", {{5, 6}, {7}}}, {"lone", {{}, {}}}}};
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Names(result_),
            (std::vector<std::string_view>{"ab", "ab.lengths", "lone", "lone.lengths"}));
  EXPECT_EQ(Values(result_, "ab", 4), (Matrix{{1, 6}, {2, 7}, {3, 8}}));

  request.request_features[1].bags = {{5}, {6, 7}};
  EXPECT_TRUE(IsInvalid(Run(request), {"\"a\" and \"b\"", "lengths 2 and 1"}));
}

TEST_P(Conformance, EveryPairOfGroupedSequencesIsCompared) {
  Load({R"(collections { name: "c"
             lookups { feature: "a" table: "t" pooling: NONE }
             lookups { feature: "b" table: "t" pooling: NONE }
             lookups { feature: "c" table: "t" pooling: NONE } }
           groups { name: "ac" keys: ["a", "c"] }
           groups { name: "bc" keys: ["b", "c"] })",
        {{"t", CountingTable()}}});
  EXPECT_TRUE(IsInvalid(
      Run({.candidates = {1}, .candidate_features = {{"a", {{1}}}, {"b", {{1, 2}}}, {"c", {{3}}}}}),
      {"\"b\" and \"c\""}));
}

TEST_P(Conformance, OnlyTheFeaturesOfAskedOutputsAreNeeded) {
  Load(SmallRanker());
  TestRequest request = SmallRequest();
  request.request_features.pop_back();
  EXPECT_TRUE(IsInvalid(Run(request), {"feature \"interests\" is missing"}));

  request.outputs = {"item"};
  request.groups = {{"mine", {"item", "history", "item"}}};
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Names(result_), (std::vector<std::string_view>{"item", "mine"}));
  EXPECT_EQ(Values(result_, "mine", 4), (Matrix{{8, 3, 8}, {0, 3, 0}}));
}

TEST_P(Conformance, HalfOutputsRoundToEvenAndOverflow) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::vector<float> values = {2049, 2051, 257, 259, 65519, -65520, 0x1.8p-24F, 3.4e38F};
  Load(OneLookup("", ConstantRows(RowFormat::kFp32, 1, values.size(),
                                  [&](size_t row) { return values[row]; })));
  TestRequest request{.candidates = {8},
                      .candidate_features = {{"f", {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}}},
                      .output_type = DataType::kFp16};
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f"),
            (Matrix{{2048}, {2052}, {257}, {259}, {65504}, {-kInfinity}, {0x1p-23}, {kInfinity}}));
  request.output_type = DataType::kBf16;
  ASSERT_TRUE(IsOk(Run(request)));
  EXPECT_EQ(Values(result_, "f"),
            (Matrix{{2048}, {2048}, {256}, {260}, {65536}, {-65536}, {0x1.8p-24}, {kInfinity}}));
}

// The patterns include subnormals, infinities and NaN.
TEST_P(Conformance, EveryBitPatternOfTheNarrowFloatsIsDecoded) {
  for (const RowFormat format : {RowFormat::kFp16, RowFormat::kBf16, RowFormat::kFp8}) {
    Random random(1);
    const size_t bytes = ElementBits(format) / 8;
    const size_t patterns = size_t{1} << ElementBits(format);
    TestTable table = RandomTable(format, 256, patterns / 256, random);
    for (size_t i = 0; i < patterns; ++i) std::memcpy(&table.bytes[i * bytes], &i, bytes);
    TestRequest request{.candidates = {1}, .candidate_features = {{"f", {{}}}}};
    for (size_t row = 0; row < table.rows; ++row) {
      request.candidate_features[0].bags[0].push_back(static_cast<int64_t>(row));
    }
    const TestModel model = OneLookup("pooling: NONE", std::move(table));
    Load(model);
    for (const DataType type : kOutputTypes) {
      request.output_type = type;
      EXPECT_TRUE(RunsCorrectly(model, request));
    }
  }
}

// The bytes are FBGEMM's layout, written out so that the oracle is checked too.
TEST_P(Conformance, PackedRowsAreReadLowestBitsFirst) {
  const auto decode = [&](RowFormat format, std::vector<uint8_t> row) {
    Random random(1);
    TestTable table = RandomTable(format, 4, 1, random);
    std::memcpy(table.bytes.data(), row.data(), row.size());
    const TestModel model = OneLookup("", std::move(table));
    Load(model);
    EXPECT_TRUE(RunsCorrectly(model, {.candidates = {1}, .candidate_features = {{"f", {{0}}}}}));
    return Values(result_, "f");
  };
  // Scale 0.5 and bias -1.
  EXPECT_EQ(decode(RowFormat::kInt8, {0, 0x38, 0, 0xBC, 0, 1, 128, 255}),
            (Matrix{{-1, -0.5, 63, 126.5}}));
  EXPECT_EQ(decode(RowFormat::kInt4, {0, 0x38, 0, 0xBC, 0x21, 0xF0}), (Matrix{{-0.5, 0, -1, 6.5}}));
  EXPECT_EQ(decode(RowFormat::kInt2, {0, 0x38, 0, 0xBC, 0b11100100}), (Matrix{{-1, -0.5, 0, 0.5}}));
  EXPECT_EQ(decode(RowFormat::kFp8, {0x38, 0xF7, 0x7F, 0x01}), (Matrix{{1, -240, 480, 0x1p-9}}));
}

}  // namespace
}  // namespace sparch::test
