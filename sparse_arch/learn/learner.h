#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "sparse_arch/learn/backward.h"
#include "sparse_arch/learn/periodic_check.h"
#include "sparse_arch/updates/overlay.h"
#include "sparse_arch/updates/update_log.h"

namespace sparch {

// Takes gradient steps, and publishes each as an update. All of its state comes from the model
// folder, so a new learner continues where another stopped. It keeps the id maps and the changed
// rows in memory. Not thread-safe.
class Learner {
 public:
  struct Rates {
    float learning_rate = 0;
    float epsilon = 1e-8F;
  };

  struct Step {
    int64_t sequence = 0;  // The step's update, or the latest one if no row changed.
    size_t rows = 0;
  };

  // `folder` must outlive the learner. `base` is the folder's BaseFingerprint. The learner
  // reserves its memory against `memory_limit`, if there is one.
  static absl::StatusOr<std::unique_ptr<Learner>> Open(
      const ModelFolder& folder, const std::string& base, const Limits& limits = {},
      const std::shared_ptr<MemoryLimit>& memory_limit = nullptr);

  // Takes a step from the latest update, whoever published it. See Backward for `gradients`.
  // After UNAVAILABLE the step may have been published. After any other error it has not.
  absl::StatusOr<Step> Learn(const Request& request, std::span<const float> gradients,
                             const Rates& rates, const Context& context = {});

 private:
  Learner(const ModelFolder& folder, const std::string& base,
          const std::shared_ptr<MemoryLimit>& memory_limit);

  absl::Status CatchUp(const Context& context);
  // Returns ALREADY_EXISTS if another publisher has taken the sequence number.
  absl::StatusOr<Step> TryStep(const Request& request, std::span<const float> gradients,
                               const Rates& rates, const Context& context);
  absl::StatusOr<TableUpdate> UpdateRows(const RowGradients& gradients, const Rates& rates,
                                         PeriodicCheck& check, Reservation& memory) const;
  // `row` is scratch space of the table's stride.
  absl::Status ReadRow(size_t table, int64_t number, std::span<std::byte> row,
                       std::span<float> weights, std::span<float> state) const;

  const ModelFolder& folder_;
  UpdateLog log_;
  Reservation kept_;  // It covers the overlay, and what the model took when it was built.
  const std::shared_ptr<BufferPool> scratch_;
  Overlay overlay_;
  Model model_;  // It has no rows loaded.
};

}  // namespace sparch
