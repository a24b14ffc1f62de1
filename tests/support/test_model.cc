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

template <typename T>
TensorToWrite Whole(const std::string& name, std::string_view dtype, std::vector<uint64_t> shape,
                    const std::vector<T>& values) {
  return WholeTensor(name, std::string(dtype), std::move(shape), std::as_bytes(std::span(values)));
}

}  // namespace

TestModel::TestModel(v1::ModelConfig config, TestTables tables, TestVectors vectors)
    : path_(dir_.path() + "/model"),
      config_(std::move(config)),
      tables_(std::move(tables)),
      vectors_(std::move(vectors)) {
  config_.set_format_version(1);
  std::vector<TensorToWrite> tensors;
  std::map<size_t, v1::TableConfig*> entries;
  for (const auto& [name, table] : tables_) {
    const size_t element = std::max<size_t>(ElementBits(table.format) / 8, 1);
    v1::TableConfig& entry = *(entries[tensors.size()] = &EntryFor(name, config_));
    if (element == 1) entry.set_format(ToProto(table.format));
    if (element == 1 || table.stride != table.dim * element) entry.set_dim(table.dim);
    tensors.push_back(
        Whole(name, DtypeOf(table.format), {table.rows, table.stride / element}, table.bytes));
    if (table.map_ids.empty()) continue;
    entry.mutable_id_map()->mutable_ids()->set_tensor(name + ".ids");
    entry.mutable_id_map()->mutable_rows()->set_tensor(name + ".rows");
    tensors.push_back(Whole(name + ".ids", "I64", {table.map_ids.size()}, table.map_ids));
    tensors.push_back(Whole(name + ".rows", "I64", {table.map_rows.size()}, table.map_rows));
  }
  for (const auto& [name, values] : vectors_)
    tensors.push_back(Whole(name, "F32", {values.size()}, values));
  std::filesystem::create_directory(path_);
  const std::vector<std::string> checksums =
      WriteSafetensors(path_ + "/tables.safetensors", tensors).value();
  for (const auto& [index, entry] : entries) entry->set_checksum(checksums[index]);
  if (!WriteConfig(path_, config_).ok()) throw std::runtime_error("cannot write the config");
}

TestModel::TestModel(const std::string& config, TestTables tables, TestVectors vectors)
    : TestModel(Parse(config), std::move(tables), std::move(vectors)) {}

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
