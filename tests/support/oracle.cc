#include "tests/support/oracle.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "kernels/reference.h"

namespace sparch::test {
namespace {

using Row = std::vector<reference::Value>;

struct Block {
  std::vector<Row> rows;
  size_t columns = 0;
  bool request_only = false;
  bool sequence = false;
  Row lengths;
  size_t padded_length = 0;
};

struct Source {
  const v1::Lookup* lookup;
  bool request_only;
};

class Oracle {
 public:
  Oracle(const TestModel& model, const TestRequest& request) : model_(model), request_(request) {
    for (const v1::Collection& collection : model.config().collections()) {
      for (const v1::Lookup& lookup : collection.lookups()) {
        const std::string key = KeyOf(lookup, collection);
        if (!sources_.contains(key)) keys_.push_back(key);
        std::vector<Source>& sources = sources_[key];
        if (model.config().duplicate_keys() == v1::LAST) sources.clear();
        if (model.config().duplicate_keys() == v1::FIRST && !sources.empty()) continue;
        sources.push_back({&lookup, collection.request_only()});
      }
    }
    for (const v1::Group& group : model.config().groups()) {
      groups_.push_back({group.name(), {group.keys().begin(), group.keys().end()}});
    }
  }

  std::vector<TestGroup> Outputs() const {
    if (request_.outputs.empty() && request_.groups.empty()) return DefaultOutputs();
    std::vector<TestGroup> outputs;
    for (const std::string& name : request_.outputs) {
      const auto group = std::ranges::find(groups_, name, &TestGroup::name);
      outputs.push_back(group != groups_.end() ? *group : TestGroup{name, {name}});
    }
    outputs.insert(outputs.end(), request_.groups.begin(), request_.groups.end());
    return outputs;
  }

  Block Compute(const TestGroup& output) const {
    std::vector<Block> blocks;
    for (const std::string& key : output.keys) {
      for (const Source& source : sources_.at(key)) blocks.push_back(Pool(source));
    }
    const bool request_only = std::ranges::all_of(blocks, &Block::request_only);
    Block all{.sequence = blocks[0].sequence,
              .lengths = blocks[0].lengths,
              .padded_length = blocks[0].padded_length};
    for (const Block& block : blocks) {
      const std::vector<Row> rows =
          block.request_only && !request_only ? Repeat(block.rows) : block.rows;
      all.rows.resize(rows.size());
      all.columns += block.columns;
      for (size_t r = 0; r < rows.size(); ++r) {
        all.rows[r].insert(all.rows[r].end(), rows[r].begin(), rows[r].end());
      }
    }
    return all;
  }

 private:
  static std::string KeyOf(const v1::Lookup& lookup, const v1::Collection& collection) {
    if (!lookup.key().empty()) return lookup.key();
    const bool several = std::ranges::any_of(collection.lookups(), [&](const v1::Lookup& other) {
      return other.feature() == lookup.feature() && other.table() != lookup.table();
    });
    return several ? lookup.feature() + "@" + lookup.table() : lookup.feature();
  }

  std::vector<TestGroup> DefaultOutputs() const {
    std::vector<TestGroup> outputs = groups_;
    std::set<std::string> taken;
    for (const TestGroup& group : groups_) {
      taken.insert(group.name);
      taken.insert(group.keys.begin(), group.keys.end());
    }
    for (const std::string& key : keys_) {
      const bool sequence = sources_.at(key)[0].lookup->pooling() == v1::NONE;
      if (groups_.empty() || (sequence && !taken.contains(key))) outputs.push_back({key, {key}});
    }
    return outputs;
  }

  std::vector<Row> Repeat(const std::vector<Row>& rows) const {
    std::vector<Row> repeated;
    for (size_t r = 0; r < rows.size(); ++r) {
      repeated.insert(repeated.end(), static_cast<size_t>(request_.candidates[r]), rows[r]);
    }
    return repeated;
  }

  int64_t RowOf(int64_t id, const std::string& table) const {
    const TestTable& data = model_.tables().at(table);
    const v1::TableConfig& config =
        *std::ranges::find(model_.config().tables(), table, &v1::TableConfig::name);
    const auto rows = static_cast<int64_t>(data.rows);
    if (data.map_ids.empty() && id >= 0 && id < rows) return id;
    const auto mapped = std::ranges::find(data.map_ids, id);
    if (mapped != data.map_ids.end()) return data.map_rows[mapped - data.map_ids.begin()];
    if (config.id_map().has_unknown_row()) return config.id_map().unknown_row();
    switch (config.out_of_range()) {
      case v1::SKIP:
        return kSkippedId;
      case v1::ROW_ZERO:
        return id == -1 ? kSkippedId : 0;
      case v1::MODULO:
        return (id % rows + rows) % rows;
      default:
        throw std::runtime_error("the request should have been rejected");
    }
  }

  // Returns the rows that one bag reads, and changes `weights` to match.
  std::vector<int64_t> Resolve(const v1::Lookup& lookup, const std::vector<int64_t>& bag,
                               std::vector<float>& weights) const {
    std::deque<std::pair<int64_t, float>> kept;
    for (size_t i = 0; i < bag.size(); ++i) {
      if (!lookup.has_padding_id() || bag[i] != lookup.padding_id())
        kept.emplace_back(bag[i], weights[i]);
    }
    while (lookup.max_length() > 0 && kept.size() > lookup.max_length()) {
      kept.erase(lookup.keep() == v1::KEEP_LAST ? kept.begin() : kept.end() - 1);
    }
    if (kept.empty() && lookup.has_default_id()) kept.emplace_back(lookup.default_id(), 1);
    std::vector<int64_t> rows;
    weights.clear();
    for (const auto& [id, weight] : kept) {
      weights.push_back(
          lookup.has_position_weights()
              ? model_.vectors().at(lookup.position_weights().tensor()).at(rows.size())
              : weight);
      rows.push_back(RowOf(id, lookup.table()));
    }
    return rows;
  }

  Block Pool(const Source& source) const {
    const v1::Lookup& lookup = *source.lookup;
    const TableView table = model_.tables().at(lookup.table()).view();
    Block block{{}, table.dim, source.request_only, lookup.pooling() == v1::NONE};
    const auto& features =
        source.request_only ? request_.request_features : request_.candidate_features;
    const auto feature = std::ranges::find(features, lookup.feature(), &TestFeature::name);
    block.padded_length = lookup.padded() ? lookup.max_length() : 0;
    if (feature == features.end()) return block;  // allowed where there are no candidates

    auto next_weight = feature->weights.begin();
    for (const std::vector<int64_t>& bag : feature->bags) {
      std::vector<float> weights(bag.size(), 1);
      for (size_t i = 0; lookup.weighted() && i < bag.size(); ++i) weights[i] = *next_weight++;
      std::vector<int64_t> rows = Resolve(lookup, bag, weights);
      block.lengths.push_back({static_cast<double>(rows.size())});
      if (lookup.padded()) {
        rows.resize(lookup.max_length(), kSkippedId);
        weights.resize(rows.size());
      }
      const std::array<uint32_t, 2> whole = {0, static_cast<uint32_t>(rows.size())};
      const Bags bags{rows.data(), block.sequence ? nullptr : whole.data(), weights.data()};
      for (uint32_t i = 0; i < (block.sequence ? whole[1] : 1); ++i) {
        block.rows.push_back(reference::PoolBag(table, bags, i, lookup.pooling() == v1::MEAN));
      }
    }
    return block;
  }

  const TestModel& model_;
  const TestRequest& request_;
  std::vector<std::string> keys_;
  std::map<std::string, std::vector<Source>> sources_;
  std::vector<TestGroup> groups_;
};

testing::AssertionResult Compare(const Tensor& actual, const Tensor& shape,
                                 const std::vector<Row>& rows) {
  const auto describe = [](const Tensor& t) {
    return std::tuple(t.name, static_cast<int>(t.type), t.rank, t.rows, t.steps, t.columns);
  };
  const auto count =
      static_cast<size_t>(shape.rows * shape.steps * (shape.rank > 1 ? shape.columns : 1));
  if (describe(actual) != describe(shape) || actual.data.size() != count * SizeOf(shape.type)) {
    return testing::AssertionFailure() << "got " << testing::PrintToString(describe(actual))
                                       << ", expected " << testing::PrintToString(describe(shape));
  }
  size_t index = 0;
  for (size_t r = 0; r < rows.size(); ++r) {
    for (size_t c = 0; c < rows[r].size(); ++c) {
      const double value = reference::ReadElement(actual.data.data(), actual.type, index++);
      if (reference::Matches(value, rows[r][c], actual.type)) continue;
      return testing::AssertionFailure()
             << actual.name << "[" << r << ", " << c << "] is " << value << ", not "
             << rows[r][c].exact << " +- " << rows[r][c].error;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace

testing::AssertionResult MatchesOracle(const Result& result, const TestModel& model,
                                       const TestRequest& request) {
  const Oracle oracle(model, request);
  size_t next = 0;
  for (const TestGroup& output : oracle.Outputs()) {
    const Block block = oracle.Compute(output);
    Tensor shape{output.name, request.output_type, 2, std::ssize(block.rows),
                 static_cast<int64_t>(block.columns)};
    if (block.padded_length > 0) {
      shape.rank = 3;
      shape.steps = static_cast<int64_t>(block.padded_length);
      shape.rows /= shape.steps;
    }
    testing::AssertionResult same = Compare(result.outputs.at(next++), shape, block.rows);
    if (same && block.sequence) {
      const std::string name = output.name + ".lengths";
      same = Compare(result.outputs.at(next++),
                     {name, DataType::kInt32, 1, std::ssize(block.lengths)}, {block.lengths});
    }
    if (!same) return same;
  }
  return testing::AssertionResult(next == result.outputs.size())
         << "outputs: " << result.outputs.size();
}

Matrix Values(const Result& result, std::string_view name, size_t step) {
  const Tensor* tensor = result.Find(name);
  if (tensor == nullptr) throw std::runtime_error("no output " + std::string(name));
  const auto columns =
      static_cast<size_t>(tensor->rank > 1 ? tensor->steps * tensor->columns : tensor->rows);
  Matrix matrix(tensor->rank > 1 ? static_cast<size_t>(tensor->rows) : 1);
  for (size_t r = 0; r < matrix.size(); ++r) {
    for (size_t c = 0; c < columns; c += step) {
      matrix[r].push_back(
          reference::ReadElement(tensor->data.data(), tensor->type, r * columns + c));
    }
  }
  return matrix;
}

}  // namespace sparch::test
