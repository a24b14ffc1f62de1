#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "sparse_arch/learn/backward.h"
#include "sparse_arch/updates/overlay.h"
#include "sparse_arch/updates/update_log.h"

namespace sparch {

// Takes gradient steps, and publishes each as an update. All that it knows comes from the folder,
// so a new one carries on where another stopped. It holds the id maps, and the rows that have
// changed. Not thread-safe.
class Learner {
 public:
  struct Rates {
    float learning_rate = 0;
    float epsilon = 1e-8F;
  };

  struct Step {
    int64_t sequence = 0;  // of its update; or, if no row changed, of the last
    size_t rows = 0;
  };

  // `folder` must outlive it. `base` is its BaseFingerprint.
  static absl::StatusOr<std::unique_ptr<Learner>> Open(const ModelFolder& folder,
                                                       const std::string& base,
                                                       const Limits& limits = {});

  // `gradients` is as for Backward. It steps from the newest update, whoever published that.
  absl::StatusOr<Step> Learn(const Request& request, std::span<const float> gradients,
                             const Rates& rates, const Context& context = {});

 private:
  Learner(const ModelFolder& folder, const std::string& base)
      : folder_(folder), log_(folder, base), overlay_(folder.tables.size()) {}

  absl::Status CatchUp();
  absl::StatusOr<TableUpdate> Descend(const RowGradients& gradients, const Rates& rates) const;
  // `row` is scratch of the table's stride.
  absl::Status ReadRow(size_t table, int64_t number, std::span<std::byte> row,
                       std::span<float> weights, std::span<float> state) const;

  const ModelFolder& folder_;
  UpdateLog log_;
  Overlay overlay_;
  Model model_;  // without rows
};

}  // namespace sparch
