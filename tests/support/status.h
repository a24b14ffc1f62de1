#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "absl/status/status.h"

namespace sparch::test {

inline testing::AssertionResult IsOk(const absl::Status& status) {
  return testing::AssertionResult(status.ok()) << status;
}

// Succeeds if the status has `code`, and its message contains all of `words`.
inline testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                                      std::initializer_list<std::string> words) {
  if (status.code() != code) return testing::AssertionFailure() << status;
  for (const std::string& word : words) {
    if (std::string(status.message()).find(word) == std::string::npos) {
      return testing::AssertionFailure() << "no '" << word << "' in " << status;
    }
  }
  return testing::AssertionSuccess();
}

inline testing::AssertionResult IsInvalid(const absl::Status& status,
                                          std::initializer_list<std::string> words) {
  return Fails(status, absl::StatusCode::kInvalidArgument, words);
}

}  // namespace sparch::test
