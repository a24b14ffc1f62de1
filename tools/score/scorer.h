#pragma once

#include <functional>
#include <memory>
#include <string>

#include "sparch/client.h"
#include "sparch/request.h"
#include "sparch/result.h"

namespace sparch::score {

// One version of a model, here or on servers. Thread-safe.
class Scorer {
 public:
  virtual ~Scorer() = default;

  virtual const v1::ModelMetadata& model() const = 0;
  // Differs for another model. The fingerprint alone misses tensors that have no checksum.
  virtual std::string signature() const { return model().fingerprint(); }

  // Shows `take` the result. INVALID_ARGUMENT means that the request is wrong, or too large.
  virtual absl::Status Score(const Request& request,
                             const std::function<void(const Result&)>& take) = 0;
};

// Loads the folder on the CPU, and checks its golden requests.
absl::StatusOr<std::unique_ptr<Scorer>> OpenLocalScorer(const std::string& folder);

// Calls at batch priority, and retries for as long as the options' timeout. It keeps to the version
// that it finds now: `version`, or if that is 0 then `preferred` if it is served, or else the
// newest.
absl::StatusOr<std::unique_ptr<Scorer>> OpenRemoteScorer(const std::string& targets,
                                                         client::ClientOptions options,
                                                         const std::string& model, int64_t version,
                                                         int64_t preferred);

}  // namespace sparch::score
