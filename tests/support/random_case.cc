#include "tests/support/random_case.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "base/text.h"

namespace sparch::test {
namespace {

// Every table has at least this many rows.
constexpr int kCommonRows = 12;

// The map has the common ids, and two that would otherwise be out of range.
void AddIdMap(v1::TableConfig& config, TestTable& table, Random& random) {
  table.map_ids = {INT64_MAX, -7, INT64_MAX};
  for (int id = 0; id < kCommonRows; ++id) table.map_ids.push_back(id);
  table.map_rows.resize(table.map_ids.size());
  for (int64_t& row : table.map_rows) row = random.Int(0, static_cast<int>(table.rows) - 1);
  if (random.OneIn(2)) config.mutable_id_map()->set_unknown_row(random.Int(0, kCommonRows - 1));
}

// Pooled keys come from one small set, so collections collide. Sequence keys start with "seq".
void AddCollection(int index, Random& random, v1::ModelConfig& config) {
  v1::Collection& collection = *config.add_collections();
  collection.set_name(Cat("c", index));
  collection.set_request_only(random.OneIn(2));
  std::set<std::string> used;
  for (int n = random.Int(1, 5); n > 0; --n) {
    v1::Lookup lookup;
    lookup.set_feature(Cat(collection.request_only() ? "u" : "i", random.Int(0, 3)));
    lookup.set_table(config.tables(random.Int(0, config.tables_size() - 1)).name());
    lookup.set_pooling(random.Pick({v1::SUM, v1::SUM, v1::MEAN, v1::MEAN, v1::NONE}));
    if (lookup.pooling() == v1::NONE) {
      lookup.set_key(Cat("seq", index, "_", n));
    } else {
      lookup.set_weighted(random.OneIn(3));
      if (random.OneIn(2)) lookup.set_key(Cat("k", random.Int(0, 2)));
    }
    if (random.OneIn(3)) {
      lookup.set_max_length(random.Pick<uint32_t>({1, 3, 70}));
      lookup.set_keep(random.Pick({v1::KEEP_FIRST, v1::KEEP_LAST}));
      lookup.set_padded(lookup.pooling() == v1::NONE && random.OneIn(2));
    }
    if (lookup.pooling() != v1::NONE && !lookup.weighted() && random.OneIn(4))
      lookup.mutable_position_weights()->set_tensor("positions");
    if (random.OneIn(4)) lookup.set_padding_id(random.Int(-1, 1));
    if (random.OneIn(4)) lookup.set_default_id(random.Int(0, kCommonRows - 1));
    const std::string identity =
        lookup.key().empty() ? lookup.feature() + lookup.table() : lookup.key();
    if (used.insert(identity).second) *collection.add_lookups() = lookup;
  }
}

std::vector<std::string> Keys(const v1::ModelConfig& config, bool sequences) {
  std::set<std::string> keys;
  for (const v1::Collection& collection : config.collections()) {
    std::map<std::string, std::set<std::string>> fed;
    for (const v1::Lookup& lookup : collection.lookups())
      fed[lookup.feature()].insert(lookup.table());
    for (const v1::Lookup& lookup : collection.lookups()) {
      if ((lookup.pooling() == v1::NONE) != sequences) continue;
      const std::string suffix = fed[lookup.feature()].size() > 1 ? "@" + lookup.table() : "";
      keys.insert(lookup.key().empty() ? lookup.feature() + suffix : lookup.key());
    }
  }
  return {keys.begin(), keys.end()};
}

std::vector<std::string> RandomGroupKeys(const v1::ModelConfig& config, Random& random) {
  const std::vector<std::string> pooled = Keys(config, false);
  const std::vector<std::string> sequences = Keys(config, true);
  if (pooled.empty() || (!sequences.empty() && random.OneIn(5))) {
    return std::vector(static_cast<size_t>(random.Int(1, 2)), random.Pick(sequences));
  }
  std::vector<std::string> keys(static_cast<size_t>(random.Int(1, 5)));
  for (std::string& key : keys) key = random.Pick(pooled);
  return keys;
}

struct FeatureUse {
  bool request_only = false;
  bool weighted = false;
  bool rejects = false;
};

std::map<std::string, FeatureUse> FeatureUses(const v1::ModelConfig& config) {
  std::map<std::string, FeatureUse> uses = {{"not_in_the_model", {}}};
  for (const v1::Collection& collection : config.collections()) {
    for (const v1::Lookup& lookup : collection.lookups()) {
      FeatureUse& use = uses[lookup.feature()];
      use.request_only = collection.request_only();
      use.weighted |= lookup.weighted();
      const auto table = std::ranges::find(config.tables(), lookup.table(), &v1::TableConfig::name);
      use.rejects |= table->out_of_range() == v1::REJECT && !table->id_map().has_unknown_row();
    }
  }
  return uses;
}

int64_t OutOfRangeId(DataType type, Random& random) {
  if (type == DataType::kInt32) return random.Pick<int64_t>({-1, -7, 41, INT32_MAX, INT32_MIN});
  return random.Pick<int64_t>({-1, -7, 41, (int64_t{1} << 32) + 1, INT64_MAX, INT64_MIN});
}

TestFeature RandomFeature(const std::string& name, const FeatureUse& use, int bags,
                          DataType id_type, Random& random) {
  TestFeature feature{name};
  const int longest = use.request_only ? random.Pick({1, 6, 40, 300}) : random.Pick({1, 1, 4, 20});
  const int shortest = random.Int(0, 1);
  const bool out_of_range = !use.rejects && random.OneIn(2);
  for (int b = 0; b < bags; ++b) {
    std::vector<int64_t>& bag = feature.bags.emplace_back(random.Int(shortest, longest));
    for (int64_t& id : bag) {
      id = out_of_range && random.OneIn(5) ? OutOfRangeId(id_type, random)
                                           : random.Int(0, kCommonRows - 1);
      if (use.weighted) feature.weights.push_back(random.Float(-2, 2));
    }
  }
  return feature;
}

void ChooseOutputs(const v1::ModelConfig& config, Random& random, TestRequest& request) {
  std::set<std::string> names;
  for (const bool sequences : {false, true}) {
    for (const std::string& key : Keys(config, sequences)) names.insert(key);
  }
  for (const v1::Group& group : config.groups()) names.insert(group.name());
  for (const std::string& name : names) {
    if (random.OneIn(3)) request.outputs.push_back(name);
  }
  for (int n = random.Int(0, 2); n > 0; --n) {
    request.groups.push_back({Cat("own", n), RandomGroupKeys(config, random)});
  }
}

}  // namespace

TestModel RandomModel(Random& random) {
  v1::ModelConfig config;
  TestTables tables;
  for (int n = random.Int(1, 4); n > 0; --n) {
    v1::TableConfig& table = *config.add_tables();
    table.set_name(Cat("t", n));
    table.set_out_of_range(random.Pick({v1::REJECT, v1::SKIP, v1::ROW_ZERO, v1::MODULO}));
    const RowFormat format = random.Pick(kFormats);
    const int dim = random.OneIn(2) ? random.Int(1, 70) : random.Pick({4, 16, 32, 64, 128, 300});
    const auto rows = static_cast<size_t>(random.Int(kCommonRows, 40));
    const auto padding = random.Pick<size_t>({0, 0, 1, 3});
    tables.emplace(table.name(),
                   RandomTable(format, static_cast<uint32_t>(dim), rows, random, padding));
    if (random.OneIn(4)) AddIdMap(table, tables.at(table.name()), random);
  }
  for (int n = random.Int(1, 4); n > 0; --n) AddCollection(n, random, config);
  config.set_duplicate_keys(random.Pick({v1::CONCAT, v1::FIRST, v1::LAST}));
  for (int n = random.Int(0, 3); n > 0; --n) {
    const std::vector<std::string> keys = RandomGroupKeys(config, random);
    v1::Group& group = *config.add_groups();
    group.set_name(n == 2 ? "k0" : Cat("g", n));  // which may hide a key
    group.mutable_keys()->Add(keys.begin(), keys.end());
  }
  std::vector<float> positions(300);
  for (float& weight : positions) weight = random.Float(-2, 2);
  return {std::move(config), std::move(tables), {{"positions", positions}}};
}

TestFeature RandomBags(const TestModel& model, const std::string& feature, int bags,
                       Random& random) {
  return RandomFeature(feature, FeatureUses(model.config()).at(feature), bags, DataType::kInt64,
                       random);
}

TestRequest RandomRequest(const TestModel& model, Random& random) {
  TestRequest request;
  request.output_type = random.Pick(kOutputTypes);
  request.id_type = random.Pick({DataType::kInt32, DataType::kInt64});
  request.length_type = random.Pick({DataType::kInt32, DataType::kInt64});
  request.one_tensor = random.OneIn(2);
  for (int n = random.Int(1, 3); n > 0; --n)
    request.candidates.push_back(random.Pick({0, 1, 2, 5, 19}));
  const int candidates = std::accumulate(request.candidates.begin(), request.candidates.end(), 0);

  for (const auto& [name, use] : FeatureUses(model.config())) {
    if (!use.request_only && candidates == 0 && random.OneIn(2)) continue;
    auto& features = use.request_only ? request.request_features : request.candidate_features;
    const int bags = use.request_only ? static_cast<int>(request.candidates.size()) : candidates;
    const int position = random.Int(0, static_cast<int>(features.size()));
    features.insert(features.begin() + position,
                    RandomFeature(name, use, bags, request.id_type, random));
  }
  if (random.OneIn(2)) ChooseOutputs(model.config(), random, request);
  return request;
}

}  // namespace sparch::test
