#include "tools/cli/json_request.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/status.h"
#include "sparch/request_builder.h"
#include "sparch/tensors.h"
#include "tools/cli/json_syntax.h"

namespace sparch::cli {
namespace {

using simdjson::dom::element;
using simdjson::dom::element_type;

absl::Status Expected(std::string_view what, element value) {
  const std::string text = simdjson::minify(value);
  return Invalid("expected ", what, ", not ", Escape(text.substr(0, 60)),
                 text.size() > 60 ? "..." : "");
}

// The values of an object that may have only these two fields, each once. Null counts as absent.
absl::StatusOr<std::array<std::optional<element>, 2>> TwoFields(
    element value, std::array<std::string_view, 2> names) {
  const std::string both = Cat(Quote(names[0]), " and ", Quote(names[1]));
  if (!value.is_object()) return Expected(Cat("an object with ", both), value);
  std::array<std::optional<element>, 2> fields;
  std::array<bool, 2> seen{};
  for (const auto [name, field] : simdjson::dom::object(value)) {
    const auto index = static_cast<size_t>(std::ranges::find(names, name) - names.begin());
    if (index == names.size()) return Invalid("unknown field ", Quote(name), "; there are ", both);
    if (std::exchange(seen[index], true)) return Invalid(Quote(name), " is given twice");
    if (!field.is_null()) fields[index] = field;
  }
  return fields;
}

absl::Status Append(element value, std::vector<int64_t>& ids) {
  if (value.type() == element_type::INT64) {
    ids.push_back(int64_t(value));
  } else if (value.type() == element_type::UINT64) {
    ids.push_back(static_cast<int64_t>(uint64_t(value)));  // an unsigned hash keeps its bits
  } else {
    // Data frames write 7 as 7.0. From 2^53 on, that may no longer be the id that was meant.
    const double number = value.is_number() ? double(value) : 0.5;
    if (number != std::trunc(number) || std::abs(number) >= 0x1p53) {
      return Expected("an integer id", value);
    }
    ids.push_back(static_cast<int64_t>(number));
  }
  return absl::OkStatus();
}

absl::Status Append(element value, std::vector<float>& weights) {
  if (!value.is_number() || std::isinf(weights.emplace_back(static_cast<float>(double(value))))) {
    return Expected("a weight that fits fp32", value);
  }
  return absl::OkStatus();
}

// Takes null, one number or a list.
template <typename T>
absl::Status ReadList(std::optional<element> value, std::vector<T>& list) {
  list.clear();
  if (!value || value->is_null()) return absl::OkStatus();
  if (!value->is_array()) return Append(*value, list);
  for (const element item : simdjson::dom::array(*value)) {
    if (auto status = Append(item, list); !status.ok()) return status;
  }
  return absl::OkStatus();
}

class RequestReader {
 public:
  explicit RequestReader(const v1::ModelMetadata& model) : model_(model) {
    for (const v1::DenseFeatureMetadata& feature : model.dense_features())
      dense_[feature.name()] = {&feature};
  }

  absl::Status Read(element request) {
    const auto fields = TwoFields(request, {"request", "candidates"});
    if (!fields.ok()) return fields.status();
    const auto& [features, candidates] = *fields;
    builder_.AddRequest();
    ++rows_[0];
    if (features) {
      if (auto status = ReadRow(*features, true); !status.ok()) return At(status, "\"request\"");
    }
    if (!candidates) return absl::OkStatus();
    if (!candidates->is_array()) return Expected("a list of candidates", *candidates);
    size_t index = 0;
    for (const element candidate : simdjson::dom::array(*candidates)) {
      builder_.AddCandidate();
      ++rows_[1];
      if (auto status = ReadRow(candidate, false); !status.ok())
        return At(status, "candidate ", index);
      ++index;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::PredictRequest> Build() {
    absl::StatusOr<v1::PredictRequest> request = builder_.Build(model_.model());
    for (auto& [name, dense] : dense_) {
      // One that no row has is missing.
      if (!request.ok() || dense.values.empty()) continue;
      dense.FillUpTo(rows_.at(dense.feature->request_only() ? 0 : 1));
      *request->add_dense_features() = client::MakeDense(name, dense.values);
    }
    return request;
  }

 private:
  struct Dense {
    void FillUpTo(size_t rows) {
      const auto& defaults = feature->default_value();
      while (values.size() < rows * defaults.size())
        values.insert(values.end(), defaults.begin(), defaults.end());
    }

    const v1::DenseFeatureMetadata* feature = nullptr;
    std::vector<float> values;
  };

  // Null, for the row or for one of its values, is the default.
  absl::Status ReadDense(element value, bool request_only, Dense& dense) {
    if (dense.feature->request_only() != request_only) return Invalid("it is on the wrong side");
    const size_t rows = rows_.at(request_only ? 0 : 1);
    const size_t dim = dense.feature->default_value_size();
    if (dense.values.size() == rows * dim) return Invalid("it is given twice");
    dense.FillUpTo(rows);
    std::vector<element> items;
    if (value.is_array()) {
      for (const element item : simdjson::dom::array(value)) items.push_back(item);
    } else if (!value.is_null()) {
      items.push_back(value);
    }
    if (!items.empty() && items.size() != dim) return Expected(Cat(dim, " numbers"), value);
    for (size_t i = 0; i < items.size(); ++i) {
      float& slot = dense.values[(rows - 1) * dim + i];
      if (items[i].is_null()) continue;
      slot = items[i].is_number() ? static_cast<float>(double(items[i])) : INFINITY;
      if (std::isinf(slot)) return Expected("a number that fits fp32", items[i]);
    }
    return absl::OkStatus();
  }

  absl::Status ReadRow(element row, bool request_only) {
    if (!row.is_object()) return Expected("an object of features", row);
    for (const auto [feature, bag] : simdjson::dom::object(row)) {
      if (const auto dense = dense_.find(feature); dense != dense_.end()) {
        if (auto status = ReadDense(bag, request_only, dense->second); !status.ok())
          return At(status, "dense feature ", Quote(feature));
        continue;
      }
      if (auto status = ReadBag(bag); !status.ok()) return At(status, "feature ", Quote(feature));
      if (!builder_.Set(feature, ids_, weights_).status().ok()) return builder_.status();
    }
    return absl::OkStatus();
  }

  absl::Status ReadBag(element bag) {
    weights_.clear();
    if (!bag.is_object()) return ReadList(bag, ids_);
    const auto fields = TwoFields(bag, {"ids", "weights"});
    if (!fields.ok()) return fields.status();
    const auto& [ids, weights] = *fields;
    absl::Status status = ReadList(ids, ids_);
    status.Update(ReadList(weights, weights_));
    if (status.ok() && weights && weights_.size() != ids_.size()) {
      return Invalid(ids_.size(), " ids have ", weights_.size(), " weights");
    }
    return status;
  }

  const v1::ModelMetadata& model_;
  std::map<std::string, Dense, std::less<>> dense_;
  std::array<size_t, 2> rows_{};  // requests and candidates so far
  client::RequestBuilder builder_;
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
};

}  // namespace

std::optional<std::string> FindJsonSyntaxError(const std::string& text) {
  simdjson::dom::parser parser;
  const auto error = parser.parse(text).error();
  if (error == simdjson::SUCCESS) return std::nullopt;
  return ExplainJsonSyntax(text).value_or(simdjson::error_message(error));
}

absl::StatusOr<v1::PredictRequest> ParseJsonRequest(const std::string& text,
                                                    const v1::ModelMetadata& model) {
  simdjson::dom::parser parser;
  element root;
  if (parser.parse(text).get(root) != simdjson::SUCCESS)
    return Invalid(FindJsonSyntaxError(text).value_or("not JSON"));
  RequestReader reader(model);
  if (!root.is_array()) {
    if (auto status = reader.Read(root); !status.ok()) return status;
    return reader.Build();
  }
  size_t index = 0;
  for (const element request : simdjson::dom::array(root)) {
    if (auto status = reader.Read(request); !status.ok()) return At(status, "request ", index);
    ++index;
  }
  if (index == 0) return Invalid("the list holds no requests");
  return reader.Build();
}

}  // namespace sparch::cli
