#include "tools/model/workload.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/status.h"
#include "kernels/half.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/safetensors.h"

namespace sparch::tools {
namespace {

// Adds a feature with an INT8 table of its own.
void AddFeature(Workload& workload, bool request_only, int index, int64_t rows, uint32_t dim,
                int mean_length, bool fixed_length) {
  const std::string name = Cat(request_only ? "user_" : "item_", index);
  workload.features.push_back(
      {name, workload.tables.size(), request_only, mean_length, fixed_length});
  workload.tables.push_back({name, RowFormat::kInt8, rows, dim});
}

Workload Ranking() {
  constexpr std::array<uint32_t, 4> kDims = {64, 128, 32, 64};
  constexpr std::array kUserLengths = {1, 4, 16, 32, 64, 128, 200, 8};
  constexpr std::array kItemLengths = {1, 1, 1, 2, 4, 8, 1, 12};
  Workload workload{.candidates = 256};
  for (const bool user : {true, false}) {
    for (int i = 0; i < 24; ++i) {
      const int mean = (user ? kUserLengths : kItemLengths)[i / 3];
      AddFeature(workload, user, i, 500'000, kDims[i % 4], mean, mean == 1);
    }
  }
  return workload;
}

// This has the shapes of MLPerf's DLRM-v2, with a cap on the rows.
Workload DlrmV2() {
  constexpr int64_t kCap = 2'000'000;
  constexpr std::array<int64_t, 26> kRows = {
      kCap, 39060, 17295, 7424, 20265, 3,  7122, 1543, 63,   kCap,   kCap,  405282, 10,
      2209, 11938, 155,   4,    976,   14, kCap, kCap, kCap, 590152, 12973, 108,    36};
  constexpr std::array kLengths = {3, 2, 1, 2, 6, 1, 1,  1,   1,  7,  3, 8, 1,
                                   6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1};
  Workload workload{.candidates = 270};
  for (int i = 0; i < 26; ++i) AddFeature(workload, false, i, kRows[i], 128, kLengths[i], true);
  return workload;
}

Workload Wide() {
  constexpr std::array<uint32_t, 4> kDims = {4, 16, 32, 128};
  Workload workload{.candidates = 150};
  for (int i = 0; i < 450; ++i) AddFeature(workload, true, i, 20'000, kDims[i % 4], 25, false);
  for (int i = 0; i < 280; ++i) AddFeature(workload, false, i, 20'000, kDims[i % 4], 14, false);
  return workload;
}

Workload Sequence() {
  return {.tables = {{"items", RowFormat::kFp16, 1'000'000, 512}},
          .features = {{"history", 0, true, 1000, true, true}, {"item", 0, false, 1, true}},
          .candidates = 2048};
}

// Its small requests cause much work, so that one client core can overload one server core.
Workload Deep() {
  Workload workload{.candidates = 16};
  for (int i = 0; i < 5; ++i) {
    AddFeature(workload, i < 4, i, 200'000, 1024, i < 4 ? 2000 : 1, true);
    workload.tables.back().format = RowFormat::kFp16;
  }
  return workload;
}

// This has one table, which is meant to be put on SSD.
Workload Large() {
  return {.tables = {{"items", RowFormat::kInt8, 16'000'000, 128}},
          .features = {{"history", 0, true, 200, true}, {"item", 0, false, 1, true}},
          .candidates = 256};
}

constexpr std::array<std::pair<std::string_view, Workload (*)()>, 6> kWorkloads = {
    {{"ranking", Ranking},
     {"dlrm-v2", DlrmV2},
     {"wide", Wide},
     {"sequence", Sequence},
     {"deep", Deep},
     {"large", Large}}};

v1::ModelConfig MakeConfig(const Workload& workload) {
  v1::ModelConfig config;
  config.set_format_version(1);
  for (const TableInfo& table : workload.tables) {
    v1::TableConfig& out = *config.add_tables();
    out.set_name(table.name);
    out.set_format(ToProto(table.format));
    out.set_dim(table.dim);
  }
  for (const bool request_only : {true, false}) {
    v1::Collection collection;
    v1::Group group;
    collection.set_name(request_only ? "user" : "candidate");
    collection.set_request_only(request_only);
    group.set_name(collection.name());
    for (const Workload::Feature& feature : workload.features) {
      if (feature.request_only != request_only) continue;
      v1::Lookup& lookup = *collection.add_lookups();
      lookup.set_feature(feature.name);
      lookup.set_table(workload.tables[feature.table].name);
      lookup.set_pooling(feature.sequence ? v1::NONE : v1::SUM);
      if (!feature.sequence) group.add_keys(feature.name);
    }
    if (collection.lookups_size() > 0) *config.add_collections() = collection;
    if (group.keys_size() > 0) *config.add_groups() = group;
  }
  return config;
}

// Fills INT8 or FP16 rows with values of about -1 to 1.
void FillRows(const TableInfo& table, std::span<std::byte> out, std::mt19937_64& random) {
  // As fp16, this mask and exponent make magnitudes from 1/8 to 2.
  const bool half = table.format == RowFormat::kFp16;
  for (size_t at = 0; at < out.size(); at += 8) {
    const uint64_t bits = half ? (random() & 0x8FFF8FFF8FFF8FFF) | 0x3000300030003000 : random();
    std::memcpy(&out[at], &bits, std::min<size_t>(8, out.size() - at));
  }
  for (size_t at = 0; !half && at < out.size(); at += table.stride) {
    const float reach = 0.5F + static_cast<float>(random() % 1024) / 2048;
    const std::array header = {FloatToFp16(2 * reach / 255), FloatToFp16(-reach)};
    std::memcpy(&out[at], header.data(), sizeof(header));
  }
}

class IdSampler {
 public:
  IdSampler(int64_t rows, double exponent, bool uniform)
      : exponent_(exponent),
        rows_(static_cast<uint64_t>(rows)),
        uniform_(uniform),
        tail_(1 - std::pow(static_cast<double>(rows + 1), 1 - exponent_)),
        step_(static_cast<uint64_t>(static_cast<double>(rows) * 0.618) + 1) {
    while (std::gcd(step_, rows_) != 1) ++step_;
  }

  int64_t operator()(std::mt19937_64& random) const {
    if (uniform_) return static_cast<int64_t>(random() % rows_);
    const double quantile = static_cast<double>(random() >> 11) * 0x1p-53;
    const auto rank = static_cast<uint64_t>(std::pow(1 - quantile * tail_, 1 / (1 - exponent_)));
    return static_cast<int64_t>(rank * step_ % rows_);
  }

 private:
  double exponent_;
  uint64_t rows_;
  bool uniform_;
  double tail_;
  uint64_t step_;  // It is coprime with rows_, so ranks map to distinct, scattered rows.
};

}  // namespace

std::vector<std::string> WorkloadNames() {
  std::vector<std::string> names;
  names.reserve(kWorkloads.size());
  for (const auto& [name, make] : kWorkloads) names.emplace_back(name);
  return names;
}

absl::StatusOr<Workload> MakeWorkload(const std::string& name, double scale) {
  if (!(scale > 0 && scale <= 1000)) return Invalid("the scale must be above 0 and at most 1000");
  for (const auto& [known, make] : kWorkloads) {
    if (name != known) continue;
    Workload workload = make();
    for (TableInfo& table : workload.tables) {
      table.rows = std::max<int64_t>(1, std::llround(static_cast<double>(table.rows) * scale));
      table.stride = RowBytes(table.format, table.dim);
    }
    return workload;
  }
  return Invalid("unknown workload ", Quote(name));
}

absl::Status WriteModel(const Workload& workload, const std::string& folder, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<TensorToWrite> tensors;
  for (const TableInfo& table : workload.tables) {
    const uint64_t width = table.format == RowFormat::kFp16 ? table.dim : table.stride;
    tensors.push_back({table.name,
                       std::string(DtypeOf(table.format)),
                       {static_cast<uint64_t>(table.rows), width},
                       [&](uint64_t /*first_row*/, std::span<std::byte> out) {
                         FillRows(table, out, random);
                         return absl::OkStatus();
                       }});
  }
  const auto checksums = WriteSafetensors(Cat(folder, "/", kDefaultTableFile), tensors);
  if (!checksums.ok()) return checksums.status();
  v1::ModelConfig config = MakeConfig(workload);
  for (int t = 0; t < config.tables_size(); ++t)
    config.mutable_tables(t)->set_checksum((*checksums)[t]);
  return WriteConfig(folder, config);
}

SideSample SampleSide(const Workload& workload, bool request_only, int32_t bags, bool uniform_ids,
                      std::mt19937_64& random) {
  SideSample side;
  for (const Workload::Feature& feature : workload.features) {
    if (feature.request_only != request_only) continue;
    side.keys.push_back(feature.name);
    const IdSampler sample(workload.tables[feature.table].rows, workload.exponent, uniform_ids);
    const auto mean = static_cast<uint64_t>(feature.mean_length);
    for (int32_t bag = 0; bag < bags; ++bag) {
      const uint64_t length = feature.fixed_length ? mean : random() % (2 * mean + 1);
      side.lengths.push_back(static_cast<int32_t>(length));
      for (uint64_t i = 0; i < length; ++i) side.ids.push_back(sample(random));
    }
  }
  return side;
}

}  // namespace sparch::tools
