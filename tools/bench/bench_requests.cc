#include <algorithm>
#include <map>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/file.h"
#include "base/status.h"
#include "sparch/request_builder.h"
#include "tools/bench/bench.h"
#include "tools/common/json_request.h"

namespace sparch::tools {
namespace {

using Requests = std::vector<v1::PredictRequest>;

// There are enough random requests that their rows do not all stay in cache.
constexpr size_t kMaxRequests = 1000;
constexpr size_t kMaxIds = size_t{16} << 20;

absl::StatusOr<Requests> ReadRequests(const std::string& path, const v1::ModelMetadata& model) {
  const absl::StatusOr<std::string> text = ReadText(path, kMaxJsonBytes);
  if (!text.ok()) return text.status();
  absl::StatusOr<v1::PredictRequest> whole = ParseJsonRequest(*text, model);
  if (whole.ok()) return Requests{*std::move(whole)};

  Requests requests;
  size_t number = 0;
  for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
    ++number;
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    absl::StatusOr<v1::PredictRequest> request = ParseJsonRequest(std::string(line), model);
    // If even the first line is not a request, the file was meant as a single request.
    if (!request.ok() && requests.empty()) break;
    if (!request.ok()) return At(request.status(), Escape(path), ": line ", number);
    requests.push_back(*std::move(request));
  }
  if (requests.empty()) return At(whole.status(), Escape(path));
  return requests;
}

size_t BagLength(const BenchOptions& options, const v1::FeatureMetadata& feature) {
  if (feature.length() > 0) return feature.length();
  return feature.request_only() ? options.request_length : options.candidate_length;
}

absl::StatusOr<Requests> RandomRequests(const BenchOptions& options,
                                        const v1::ModelMetadata& model) {
  std::map<std::string, int64_t> table_rows;
  for (const v1::TableMetadata& table : model.tables()) table_rows[table.name()] = table.rows();
  std::vector<std::uniform_int_distribution<int64_t>> draws;
  size_t total = 1;
  for (const v1::FeatureMetadata& feature : model.features()) {
    // The range of a feature that goes straight to no table is unknown, so it gets 0 and 1.
    int64_t rows = feature.tables().empty() ? 2 : INT64_MAX;
    for (const std::string& table : feature.tables()) rows = std::min(rows, table_rows[table]);
    draws.emplace_back(0, std::max<int64_t>(rows - 1, 0));
    total += (feature.request_only() ? 1 : options.candidates) * (BagLength(options, feature) + 1);
  }
  for (const v1::DenseFeatureMetadata& dense : model.dense_features())
    total += dense.default_value_size() * (dense.request_only() ? 1 : options.candidates);
  if (total > kMaxIds) return Invalid("a request would have over ", kMaxIds, " ids and bags");

  std::mt19937_64 random(1);
  std::vector<int64_t> ids;
  const auto fill_row = [&](client::RequestBuilder& row, bool request_only) {
    for (int f = 0; f < model.features_size(); ++f) {
      const v1::FeatureMetadata& feature = model.features(f);
      if (feature.request_only() != request_only) continue;
      ids.resize(BagLength(options, feature));
      std::ranges::generate(ids, [&] { return draws[f](random); });
      row.Set(feature.name(), ids, std::vector(feature.weighted() ? ids.size() : 0, 0.5F));
    }
    for (const v1::DenseFeatureMetadata& dense : model.dense_features()) {
      if (dense.request_only() == request_only)
        row.SetDense(dense.name(), std::vector(dense.default_value_size(), 0.5F));
    }
  };
  Requests requests(std::min(kMaxRequests, kMaxIds / total));
  for (v1::PredictRequest& request : requests) {
    client::RequestBuilder builder;
    fill_row(builder.AddRequest(), true);
    for (size_t c = 0; c < options.candidates; ++c) fill_row(builder.AddCandidate(), false);
    absl::StatusOr<v1::PredictRequest> built = builder.Build(model.model());
    if (!built.ok()) return built.status();
    request = *std::move(built);
  }
  return requests;
}

}  // namespace

absl::StatusOr<Requests> MakeBenchRequests(const BenchOptions& options,
                                           const v1::ModelMetadata& model) {
  absl::StatusOr<Requests> requests =
      options.file.empty() ? RandomRequests(options, model) : ReadRequests(options.file, model);
  if (!requests.ok()) return requests;
  for (v1::PredictRequest& request : *requests) {
    request.set_version(options.remote.version);
    request.set_priority(options.batch ? v1::BATCH : v1::ONLINE);
  }
  return requests;
}

}  // namespace sparch::tools
