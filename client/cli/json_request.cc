#include "client/cli/json_request.h"

#include <simdjson.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/status.h"
#include "client/cli/json_syntax.h"
#include "client/request_builder.h"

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
  absl::Status Read(element request) {
    const auto fields = TwoFields(request, {"request", "candidates"});
    if (!fields.ok()) return fields.status();
    const auto& [features, candidates] = *fields;
    builder_.AddRequest();
    if (features) {
      if (auto status = ReadRow(*features); !status.ok()) return At(status, "\"request\"");
    }
    if (!candidates) return absl::OkStatus();
    if (!candidates->is_array()) return Expected("a list of candidates", *candidates);
    size_t index = 0;
    for (const element candidate : simdjson::dom::array(*candidates)) {
      builder_.AddCandidate();
      if (auto status = ReadRow(candidate); !status.ok()) return At(status, "candidate ", index);
      ++index;
    }
    return absl::OkStatus();
  }

  const client::RequestBuilder& builder() const { return builder_; }

 private:
  absl::Status ReadRow(element row) {
    if (!row.is_object()) return Expected("an object of features", row);
    for (const auto [feature, bag] : simdjson::dom::object(row)) {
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

  client::RequestBuilder builder_;
  std::vector<int64_t> ids_;
  std::vector<float> weights_;
};

}  // namespace

absl::StatusOr<v1::PredictRequest> ParseJsonRequest(const std::string& text,
                                                    const std::string& model) {
  simdjson::dom::parser parser;
  element root;
  if (const auto error = parser.parse(text).get(root); error != simdjson::SUCCESS) {
    return Invalid(ExplainJsonSyntax(text).value_or(simdjson::error_message(error)));
  }
  RequestReader reader;
  if (!root.is_array()) {
    if (auto status = reader.Read(root); !status.ok()) return status;
    return reader.builder().Build(model);
  }
  size_t index = 0;
  for (const element request : simdjson::dom::array(root)) {
    if (auto status = reader.Read(request); !status.ok()) return At(status, "request ", index);
    ++index;
  }
  if (index == 0) return Invalid("the list holds no requests");
  return reader.builder().Build(model);
}

}  // namespace sparch::cli
