// Random valid models and requests, which between them use the whole contract.
#pragma once

#include "tests/support/random.h"
#include "tests/support/test_model.h"
#include "tests/support/test_request.h"

namespace sparch::test {

TestModel RandomModel(Random& random);

// `model` must come from RandomModel.
TestRequest RandomRequest(const TestModel& model, Random& random);

// Returns `bags` valid bags of one of that model's features.
TestFeature RandomBags(const TestModel& model, const std::string& feature, int bags,
                       Random& random);

}  // namespace sparch::test
