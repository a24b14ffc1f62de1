#include "tests/support/test_model.h"

#include <google/protobuf/text_format.h>

#include <algorithm>
#include <stdexcept>

#include "sparse_arch/files/config.h"
#include "sparse_arch/files/safetensors.h"

namespace sparch::test {
namespace {

v1::ModelConfig Parse(const std::string& text) {
  v1::ModelConfig config;
  if (!google::protobuf::TextFormat::ParseFromString(text, &config)) throw std::runtime_error(text);
  return config;
}

v1::TableConfig& EntryFor(const std::string& name, v1::ModelConfig& config) {
  for (v1::TableConfig& entry : *config.mutable_tables()) {
    if (entry.name() == name) return entry;
  }
  v1::TableConfig& entry = *config.add_tables();
  entry.set_name(name);
  return entry;
}

}  // namespace

TestModel::TestModel(v1::ModelConfig config, TestTables tables)
    : path_(dir_.path() + "/model"), config_(std::move(config)), tables_(std::move(tables)) {
  config_.set_format_version(1);
  std::vector<TensorToWrite> tensors;
  for (const auto& entry : tables_) {
    const TestTable& table = entry.second;
    const size_t element = std::max<size_t>(ElementBits(table.format) / 8, 1);
    const std::array dtypes = {"F32", "F16", "BF16"};
    const bool packed = element == 1;
    v1::TableConfig& described = EntryFor(entry.first, config_);
    if (packed) described.set_format(ToProto(table.format));
    if (packed || table.stride != table.dim * element) described.set_dim(table.dim);
    tensors.push_back({entry.first, packed ? "U8" : dtypes.at(static_cast<size_t>(table.format)),
                       table.rows, table.stride / element,
                       [&table](uint64_t first, std::span<std::byte> out) {
                         std::copy_n(&table.bytes[first * table.stride], out.size(), out.begin());
                       }});
  }
  std::filesystem::create_directory(path_);
  const absl::Status status = WriteSafetensors(path_ + "/tables.safetensors", tensors);
  if (!status.ok()) throw std::runtime_error(status.ToString());
  std::string text;
  google::protobuf::TextFormat::PrintToString(config_, &text);
  Overwrite(path_ + "/model.pbtxt", text);
}

TestModel::TestModel(const std::string& config, TestTables tables)
    : TestModel(Parse(config), std::move(tables)) {}

std::unique_ptr<Engine> TestModel::Load(const EngineOptions& options) const {
  absl::StatusOr<std::unique_ptr<Engine>> engine = Engine::Load(path_, options);
  if (!engine.ok()) throw std::runtime_error(engine.status().ToString());
  return *std::move(engine);
}

TestModel SmallRanker() {
  return {R"(
    collections {
      name: "user" request_only: true
      lookups { feature: "history" table: "t" pooling: MEAN }
      lookups { feature: "interests" table: "t" weighted: true }
    }
    collections { name: "candidate" lookups { feature: "item" table: "t" } }
    groups { name: "user" keys: ["interests"] }
    groups { name: "pair" keys: ["history", "item"] })",
          {{"t", CountingTable()}}};
}

}  // namespace sparch::test
