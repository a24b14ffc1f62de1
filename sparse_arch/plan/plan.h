// A plan replaces TorchRec's regrouping. It lists a request's outputs, and for each lookup the
// places in them where its result belongs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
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
    std::optional<uint32_t> head_output;  // its position among the head's, if the head writes it
  };

  // A group or a key that the head takes.
  struct HeadInput {
    std::string name;
    std::vector<uint32_t> keys;
    Output shape;  // its `name` is empty; `request_only` is false if the rows are repeated
  };

  struct Place {
    uint32_t lookup;
    uint32_t output;
    uint32_t column;
  };

  // A step runs one lookup once, and stores its result in all of its places.
  struct Step {
    uint32_t lookup;
    std::span<const Place> places;
  };

  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  // Plans the outputs that `request` asks for, reusing this plan's memory. `head_inputs` is empty
  // if the model has no head. The plan points at names in all three arguments.
  absl::Status CompileRequest(const Schema& schema, const Request& request,
                              std::span<const HeadInput> head_inputs);
  // Plans groups and keys, as if the model had no head.
  absl::Status Compile(const Schema& schema, std::span<const std::string_view> names,
                       std::span<const GroupSpec> groups) {
    return CompileRequest(schema, {.outputs = names, .groups = groups}, {});
  }

  // Given that this plan has the default outputs, returns true if `request` asks for just those.
  bool IsDefaultFor(const Request& request) const;
  // Returns the position of the output that `top_k` ranks by, or past the reply's if there is none.
  size_t FindRanking(const TopK& top_k) const;

  // The outputs of the reply come first. If the head is used, its inputs follow.
  std::span<const Output> outputs() const { return outputs_; }
  std::span<const Output> reply_outputs() const { return outputs().first(num_reply_outputs_); }
  std::span<const Step> steps() const { return steps_; }
  bool uses_head() const { return num_reply_outputs_ < outputs_.size(); }
  bool has_sequences() const { return has_sequences_; }

 private:
  absl::Status AddReplyOutputs(const Schema& schema, const Request& request, bool has_head);
  absl::Status AddNamed(const Schema& schema, std::string_view name, bool has_head);
  absl::Status AddGroup(const Schema& schema, const GroupSpec& group);
  absl::Status AddOutput(const Schema& schema, std::string_view name,
                         std::span<const uint32_t> keys, bool per_candidate = false);
  absl::Status CheckNamesDiffer();

  std::vector<Output> outputs_;
  size_t num_reply_outputs_ = 0;
  bool has_sequences_ = false;
  std::vector<Place> places_;
  std::vector<Step> steps_;
  std::vector<uint32_t> keys_;                                   // scratch
  std::vector<std::pair<std::string_view, bool>> sorted_names_;  // scratch; true for a sequence
};

// Checks a name in a model or a request. Names must be printable, because they go into messages,
// metrics and terminals.
absl::Status CheckName(std::string_view kind, std::string_view name);

}  // namespace sparch
