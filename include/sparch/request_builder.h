#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/v1/inference.pb.h"

namespace sparch::client {

// Builds a PredictRequest row by row. A feature that a row leaves out is an empty bag there, unless
// the model's catalog has it for that candidate.
//
//   RequestBuilder builder;
//   builder.AddRequest().Set("history", history);
//   for (const int64_t& item : items) builder.AddCandidate().Set("item", {&item, 1});
//   absl::StatusOr<v1::PredictRequest> request = builder.Build("ranker");
class RequestBuilder {
 public:
  RequestBuilder() = default;
  // With the model's metadata, a row may also leave out a dense feature that other rows set. It
  // gets the catalog's values, or else the feature's defaults.
  explicit RequestBuilder(const v1::ModelMetadata& model);

  // Starts a ranking request. Set then gives its request-only features.
  RequestBuilder& AddRequest();
  // Starts a candidate of the latest request, or of a new one if there is none. Set then gives
  // the candidate's features.
  RequestBuilder& AddCandidate();
  // Makes the whole catalog the candidates of the latest request, apart from the keys in `exclude`.
  // Every request must do the same, and the PredictRequest then needs its `top_k`.
  RequestBuilder& AddAllItems(std::span<const int64_t> exclude = {});
  // `weights` has one value per id. Either all of a feature's non-empty bags have weights, or none.
  RequestBuilder& Set(std::string_view feature, std::span<const int64_t> ids,
                      std::span<const float> weights = {});

  // Without the model's metadata, every candidate, or every request, must set a dense feature. Each
  // gives the same number of values.
  RequestBuilder& SetDense(std::string_view feature, std::span<const float> values);

  // Returns the first error so far. Build returns it too.
  const absl::Status& status() const { return status_; }

  absl::StatusOr<v1::PredictRequest> Build(const std::string& model) const;

 private:
  struct Column {
    struct Bag {
      size_t row;
      int32_t length;
    };
    std::vector<Bag> bags;
    std::vector<int64_t> ids;
    std::vector<float> weights;
  };

  struct Dense {
    // Gives the defaults, if they are known, to those of the first `rows` that have no values.
    void FillUpTo(size_t rows);

    std::string omitted;  // This has a byte for each row, as in v1::Omitted.
    std::vector<float> values;
    std::vector<float> defaults;
  };

  struct Side {
    void AppendTo(google::protobuf::RepeatedPtrField<v1::KeyedJaggedTensor>& tensors) const;
    absl::Status AppendDense(v1::PredictRequest& request) const;
    void ListOmitted(v1::PredictRequest& request) const;
    size_t Bytes() const;

    size_t rows = 0;
    std::map<std::string, Column, std::less<>> columns;
    std::map<std::string, Dense, std::less<>> dense;
  };

  Side request_side_;
  Side candidate_side_;
  std::vector<int32_t> candidates_;
  absl::Status status_;
};

}  // namespace sparch::client
