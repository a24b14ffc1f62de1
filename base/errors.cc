#include "sparch/errors.h"

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace sparch {
namespace {

constexpr const char* kFeaturePayload = "sparch/feature";
constexpr const char* kBagPayload = "sparch/bag";
constexpr const char* kRetryablePayload = "sparch/retryable";

}  // namespace

ErrorDetails GetErrorDetails(const absl::Status& status) {
  const auto text = [&](const char* name) {
    return std::string(status.GetPayload(name).value_or(absl::Cord()));
  };
  ErrorDetails details{.feature = text(kFeaturePayload),
                       .retryable = status.GetPayload(kRetryablePayload).has_value()};
  if (int64_t bag = 0; absl::SimpleAtoi(text(kBagPayload), &bag)) details.bag = bag;
  return details;
}

absl::Status WithErrorDetails(absl::Status status, const ErrorDetails& details) {
  if (!details.feature.empty()) status.SetPayload(kFeaturePayload, absl::Cord(details.feature));
  // Clang 19 cannot link the constructor from a temporary string in an abseil that GCC has built.
  const std::string bag = absl::StrCat(details.bag.value_or(0));
  if (details.bag) status.SetPayload(kBagPayload, absl::Cord(bag));
  if (details.retryable) status.SetPayload(kRetryablePayload, absl::Cord("true"));
  return status;
}

}  // namespace sparch
