#include "sparse_arch/plan/describe.h"

#include <set>

#include "sparse_arch/plan/plan.h"
#include "sparse_arch/tables/config_types.h"

namespace sparch {
namespace {

// Collects the features that a caller must send for an output.
class Needs {
 public:
  explicit Needs(const Schema& schema) : schema_(schema) {}

  void Add(const IdSource& source) {
    if (source.kind == IdSource::kDense) {
      dense_.insert(source.index);
    } else if (source.kind == IdSource::kGraphOutput) {
      for (const IdSource& input : schema_.id_graph_inputs) Add(input);
    } else if (const Feature& feature = schema_.features[source.index]; feature.ids) {
      Add(*feature.ids);
      if (feature.weights) Add(*feature.weights);
    } else {
      features_.insert(source.index);
    }
  }

  void ListIn(v1::OutputMetadata& out) const {
    for (const uint32_t feature : features_) out.add_features(schema_.features[feature].name);
    for (const uint32_t dense : dense_) out.add_features(schema_.dense[dense].name);
  }

 private:
  const Schema& schema_;
  std::set<uint32_t> features_;
  std::set<uint32_t> dense_;
};

void DescribeOutput(const Schema& schema, std::string_view name, std::span<const uint32_t> keys,
                    v1::OutputMetadata& out) {
  Plan plan;
  plan.Compile(schema, {&name, 1}, {}).IgnoreError();  // CompileSchema has checked this output
  const Plan::Output& output = plan.outputs()[0];
  out.set_name(std::string(name));
  out.set_request_only(output.request_only);
  out.set_sequence(output.sequence);
  out.set_columns(output.columns);
  out.set_padded_length(output.padded_length);
  Needs needs(schema);
  for (const Plan::Step& step : plan.steps())
    needs.Add({IdSource::kFeature, schema.lookups[step.lookup].feature});
  needs.ListIn(out);
  int64_t column = 0;
  for (const uint32_t key : keys) {
    v1::ColumnRange& range = *out.add_keys();
    range.set_key(schema.keys[key].name);
    range.set_begin(column);
    for (const uint32_t lookup : schema.keys[key].lookups) {
      column += schema.tables[schema.lookups[lookup].table].dim;
    }
    range.set_end(column);
  }
}

void DescribeHead(const Schema& schema, v1::ModelMetadata& metadata) {
  v1::OutputMetadata common;
  common.set_from_head(true);
  common.set_is_default(true);
  Needs needs(schema);
  for (const uint32_t feature : schema.head_features) needs.Add({IdSource::kFeature, feature});
  for (uint32_t d = 0; d < schema.dense.size(); ++d) {
    const DenseFeature& dense = schema.dense[d];
    v1::DenseFeatureMetadata& out = *metadata.add_dense_features();
    out.set_name(dense.name);
    out.set_request_only(dense.request_only);
    out.mutable_default_value()->Add(dense.defaults.begin(), dense.defaults.end());
    if (dense.used) needs.Add({IdSource::kDense, d});
  }
  needs.ListIn(common);
  for (const HeadOutput& output : schema.head_outputs) {
    v1::OutputMetadata& out = *metadata.add_outputs() = common;
    out.set_name(output.name);
    out.set_request_only(output.request_only);
    out.set_columns(output.columns());
    out.mutable_row_shape()->Add(output.row_shape.begin(), output.row_shape.end());
  }
}

}  // namespace

v1::ModelMetadata Describe(const Schema& schema) {
  v1::ModelMetadata metadata;
  metadata.set_fingerprint(schema.fingerprint);
  for (const TableInfo& table : schema.tables) {
    v1::TableMetadata& out = *metadata.add_tables();
    out.set_name(table.name);
    out.set_format(ToProto(table.format));
    out.set_rows(table.rows);
    out.set_dim(table.dim);
    out.set_stride(static_cast<int64_t>(table.stride));
    out.set_out_of_range(ToProto(table.out_of_range));
    out.set_has_id_map(table.has_id_map);
  }
  std::vector<v1::FeatureMetadata*> described(schema.features.size());
  for (size_t f = 0; f < described.size(); ++f) {
    const Feature& feature = schema.features[f];
    if (feature.ids) continue;
    v1::FeatureMetadata& out = *(described[f] = metadata.add_features());
    out.set_name(feature.name);
    out.set_request_only(feature.request_only);
    out.set_weighted(feature.weighted);
    out.set_alias(feature.alias);
    out.set_length(feature.length);
  }
  std::set<std::pair<uint32_t, uint32_t>> fed;
  for (const Lookup& lookup : schema.lookups) {
    if (described[lookup.feature] != nullptr && fed.emplace(lookup.feature, lookup.table).second)
      described[lookup.feature]->add_tables(schema.tables[lookup.table].name);
  }

  DescribeHead(schema, metadata);
  const bool headless = schema.head_outputs.empty();
  for (const Group& group : schema.groups) {
    v1::OutputMetadata& out = *metadata.add_outputs();
    DescribeOutput(schema, group.name, group.keys, out);
    out.set_is_group(true);
    out.set_is_default(headless);
  }
  const std::set<std::string_view> defaults(schema.default_outputs.begin(),
                                            schema.default_outputs.end());
  for (uint32_t key = 0; key < schema.keys.size(); ++key) {
    const std::string& name = schema.keys[key].name;
    if (schema.group_index.Find(name)) continue;
    v1::OutputMetadata& out = *metadata.add_outputs();
    DescribeOutput(schema, name, {&key, 1}, out);
    out.set_is_default(headless && defaults.contains(name));
  }
  return metadata;
}

}  // namespace sparch
