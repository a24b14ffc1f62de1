// Computes expected outputs the slow way, as TorchRec would: pool every lookup, repeat, and
// concatenate. It works from the config and shares nothing with the engine's schema or plan.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "sparch/result.h"
#include "tests/support/test_model.h"
#include "tests/support/test_request.h"

namespace sparch::test {

// `request` must be valid for `model`.
testing::AssertionResult MatchesOracle(const Result& result, const TestModel& model,
                                       const TestRequest& request);

using Matrix = std::vector<std::vector<double>>;

// Returns every `step`th column of an output, or one row for lengths. Throws if there is none.
Matrix Values(const Result& result, std::string_view name, size_t step = 1);

}  // namespace sparch::test
