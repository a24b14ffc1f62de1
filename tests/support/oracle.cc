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
    Block all{.sequence = blocks[0].sequence, .lengths = blocks[0].lengths};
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
    const auto rows = static_cast<int64_t>(model_.tables().at(table).rows);
    if (id >= 0 && id < rows) return id;
    switch (std::ranges::find(model_.config().tables(), table, &v1::TableConfig::name)
                ->out_of_range()) {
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

  Block Pool(const Source& source) const {
    const v1::Lookup& lookup = *source.lookup;
    const TableView table = model_.tables().at(lookup.table()).view();
    Block block{{}, table.dim, source.request_only, lookup.pooling() == v1::NONE};
    const auto& side =
        source.request_only ? request_.request_features : request_.candidate_features;
    const auto feature = std::ranges::find(side, lookup.feature(), &TestFeature::name);
    if (feature == side.end()) return block;  // allowed where there are no candidates

    size_t position = 0;
    for (const std::vector<int64_t>& bag : feature->bags) {
      std::vector<int64_t> rows;
      std::vector<float> weights;
      for (const int64_t id : bag) {
        const float weight = lookup.weighted() ? feature->weights.at(position++) : 1;
        if (lookup.has_padding_id() && id == lookup.padding_id()) continue;
        rows.push_back(RowOf(id, lookup.table()));
        weights.push_back(weight);
      }
      if (rows.empty() && lookup.has_default_id()) {
        rows = {RowOf(lookup.default_id(), lookup.table())};
        weights = {1};
      }
      block.lengths.push_back({static_cast<double>(rows.size())});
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
    return std::tuple(t.name, static_cast<int>(t.type), t.rank, t.rows, t.columns);
  };
  const auto count = static_cast<size_t>(shape.rows * (shape.rank == 2 ? shape.columns : 1));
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
    testing::AssertionResult same =
        Compare(result.outputs.at(next++),
                {output.name, request.output_type, 2, std::ssize(block.rows),
                 static_cast<int64_t>(block.columns)},
                block.rows);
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
  const auto columns = static_cast<size_t>(tensor->rank == 2 ? tensor->columns : tensor->rows);
  Matrix matrix(tensor->rank == 2 ? static_cast<size_t>(tensor->rows) : 1);
  for (size_t r = 0; r < matrix.size(); ++r) {
    for (size_t c = 0; c < columns; c += step) {
      matrix[r].push_back(
          reference::ReadElement(tensor->data.data(), tensor->type, r * columns + c));
    }
  }
  return matrix;
}

}  // namespace sparch::test
