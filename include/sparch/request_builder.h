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

// Builds a PredictRequest row by row. A feature that a row leaves out is an empty bag there.
//
//   RequestBuilder builder;
//   builder.AddRequest().Set("history", history);
//   for (const int64_t& item : items) builder.AddCandidate().Set("item", {&item, 1});
//   absl::StatusOr<v1::PredictRequest> request = builder.Build("ranker");
class RequestBuilder {
 public:
  // Starts a ranking request. Set then gives its request-only features.
  RequestBuilder& AddRequest();
  // Starts a candidate of the latest request, or of a new one if there is none. Set then gives
  // the candidate's features.
  RequestBuilder& AddCandidate();
  // `weights` has one value per id. Either all of a feature's non-empty bags have weights, or none.
  RequestBuilder& Set(std::string_view feature, std::span<const int64_t> ids,
                      std::span<const float> weights = {});

  // Every candidate, or every request, must set a dense feature with the same number of values.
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
    size_t rows = 0;
    std::vector<float> values;
  };

  struct Side {
    void AppendTo(google::protobuf::RepeatedPtrField<v1::KeyedJaggedTensor>& tensors) const;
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
