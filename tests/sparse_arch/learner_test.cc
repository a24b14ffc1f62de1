#include "sparse_arch/learn/learner.h"

#include <gtest/gtest.h>

#include <bit>

#include "base/text.h"
#include "kernels/quantize.h"
#include "tests/support/backend.h"
#include "tests/support/oracle.h"
#include "tests/support/random_case.h"
#include "tests/support/status.h"

namespace sparch::test {
namespace {

std::vector<double> Flat(const Result& result) {
  std::vector<double> values;
  for (const Tensor& output : result.outputs) {
    if (IsInteger(output.type)) continue;
    const std::span floats(reinterpret_cast<const float*>(output.data.data()),
                           output.data.size() / sizeof(float));
    values.insert(values.end(), floats.begin(), floats.end());
  }
  return values;
}

// Outputs are linear in the rows. So after an SGD step at rate 1, the dot product of their change
// and the given gradient is minus the squared length of the step. That holds only if the backward
// pass handles every destination, repeat, weight and skipped id correctly.
TEST(Learner, BackwardIsTheTransposeOfServing) {
  size_t moved = 0;
  for (uint64_t seed = 1; seed <= 80; ++seed) {
    Random random(seed);
    const TestModel shape = RandomModel(random);
    v1::ModelConfig config = shape.config();
    TestTables tables = shape.tables();
    for (v1::TableConfig& entry : *config.mutable_tables()) {
      TestTable& table = tables.at(entry.name());
      TestTable zeros =
          ConstantRows(RowFormat::kFp32, table.dim, table.rows, [](size_t) { return 0.0F; });
      zeros.map_ids = table.map_ids;
      zeros.map_rows = table.map_rows;
      table = zeros;
      entry.clear_format();
      entry.set_mutable_(true);
      entry.set_optimizer(v1::SGD);
    }
    const TestModel model(config, tables, shape.vectors());
    TestRequest asked = RandomRequest(model, random);
    asked.output_type = DataType::kFp32;
    const EncodedRequest request(asked);
    const std::unique_ptr<Engine> engine = model.Load();
    PoisonedOutputs outputs;
    Result result;
    ASSERT_TRUE(IsOk(engine->Run(request.get(), outputs, result)));
    std::vector<float> gradients(Flat(result).size());
    for (float& gradient : gradients) gradient = random.Float(-1, 1);

    const ModelFolder folder = ModelFolder::Open(model.path()).value();
    ASSERT_TRUE(IsOk(Learner::Open(folder, folder.schema.fingerprint)
                         .value()
                         ->Learn(request.get(), gradients, {1})
                         .status()));
    double squares = 0;
    const auto apply = [&](const Update& update, int64_t sequence) {
      for (const TableUpdate& table : update.tables) {
        for (const float step : std::span(reinterpret_cast<const float*>(table.weights.data()),
                                          table.weights.size() / 4))
          squares += double{step} * step;
      }
      return engine->Apply(update, sequence);
    };
    moved += ReplayUpdates(folder, apply).value();
    ASSERT_TRUE(IsOk(engine->Run(request.get(), outputs, result)));
    double along = 0;
    double size = 0;
    const std::vector<double> values = Flat(result);
    for (size_t i = 0; i < values.size(); ++i) {
      along += values[i] * gradients[i];
      size += std::abs(values[i] * gradients[i]);
    }
    // Sums here have at most about a thousand terms.
    EXPECT_NEAR(-along, squares, size * 1024 * 0x1p-24) << "seed " << seed;
  }
  EXPECT_GT(moved, 50U);
}

// The tables are in a sparse file. With 32-bit keys, row 5 of "c" would collide with row 5 of "a".
TEST(Learner, TablesThatTogetherPassTwoToThe32RowsKeepTheirOwn) {
  const TempDir dir;
  constexpr uint64_t kRows = uint64_t{1} << 31;
  std::string header;
  std::string config = "format_version: 1";
  std::string lookups;
  for (const uint64_t t : {0, 1, 2}) {
    const std::string name(1, static_cast<char>('a' + t));
    header += Cat(t == 0 ? "{\"" : ",\"", name, R"(":{"dtype":"F16","shape":[)", kRows,
                  R"(,1],"data_offsets":[)", 2 * kRows * t, ",", 2 * kRows * (t + 1), "]}");
    config += Cat(" tables { name: '", name, "' mutable: true optimizer: SGD }");
    lookups += Cat("lookups { feature: 'f' table: '", name, "' }");
  }
  header += "}";
  const auto size = std::bit_cast<std::array<char, 8>>(header.size());
  Overwrite(dir.path() + "/tables.safetensors", std::string(size.data(), 8) + header);
  std::filesystem::resize_file(dir.path() + "/tables.safetensors", 8 + header.size() + 6 * kRows);
  Overwrite(dir.path() + "/model.pbtxt", Cat(config, " collections { name: 'c' ", lookups, "}"));
  const ModelFolder folder = ModelFolder::Open(dir.path()).value();

  const std::unique_ptr<Learner> learner = Learner::Open(folder, "base").value();
  for (const DataType type : {DataType::kInt32, DataType::kInt64}) {
    const EncodedRequest request(
        {.candidates = {2}, .candidate_features = {{"f", {{INT32_MAX}, {5}}}}, .id_type = type});
    EXPECT_EQ(learner->Learn(request.get(), std::vector<float>{1, 2, 3, 4, 5, 6}, {1}).value().rows,
              6U);
  }
  Overlay overlay(3);
  ASSERT_TRUE(IsOk(UpdateLog(folder, "base").CatchUp([&](const Update& update, int64_t) {
    overlay.Add(update);
    return absl::OkStatus();
  })));
  std::vector<float> weights;
  for (const Overlay::Table& table : overlay.tables) {
    for (const int64_t row : {INT32_MAX, 5})
      DecodeFloatRow(RowFormat::kFp16, table.weights.Find(row).data(),
                     {&weights.emplace_back(), 1});
  }
  EXPECT_EQ(weights, (std::vector<float>{-2, -4, -6, -8, -10, -12}));
}

}  // namespace
}  // namespace sparch::test
