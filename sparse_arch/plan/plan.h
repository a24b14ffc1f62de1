// The regroup, compiled away: for each lookup, the places in the outputs where its result belongs.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "sparch/request.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// A sequence output "x" comes with "x.lengths".
inline constexpr std::string_view kLengthsSuffix = ".lengths";

class Plan {
 public:
  struct Output {
    std::string_view name;
    uint32_t columns = 0;
    bool request_only = true;
    bool sequence = false;
    uint32_t padded_length = 0;
  };

  struct Place {
    uint32_t lookup;
    uint32_t output;
    uint32_t column;
  };

  // A lookup that runs, once, and all of its places.
  struct Step {
    uint32_t lookup;
    std::span<const Place> places;
  };

  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  // Plans the outputs that a Request names, reusing this plan's memory. The plan points at the
  // names in `schema`, `names` and `groups`.
  absl::Status Compile(const Schema& schema, std::span<const std::string_view> names,
                       std::span<const GroupSpec> groups);

  std::span<const Output> outputs() const { return outputs_; }
  std::span<const Step> steps() const { return steps_; }

 private:
  absl::Status AddNamed(const Schema& schema, std::string_view name);
  absl::Status AddGroup(const Schema& schema, const GroupSpec& group);
  absl::Status AddOutput(const Schema& schema, std::string_view name,
                         std::span<const uint32_t> keys);
  absl::Status CheckNamesDiffer();

  std::vector<Output> outputs_;
  std::vector<Place> places_;
  std::vector<Step> steps_;
  std::vector<uint32_t> keys_;                                   // scratch
  std::vector<std::pair<std::string_view, bool>> sorted_names_;  // scratch; true for a sequence
};

// Names must be printable, because they go into messages, metrics and terminals.
absl::Status CheckName(std::string_view kind, std::string_view name);

}  // namespace sparch
