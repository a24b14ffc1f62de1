// A plan replaces TorchRec's regrouping. It lists a request's outputs, and for each lookup the
// places in them where its result belongs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "sparch/request.h"
#include "sparse_arch/plan/schema.h"

namespace sparch {

// A sequence output "x" comes with "x.lengths".
inline constexpr std::string_view kLengthsSuffix = ".lengths";

// These outputs may follow those that a request asks for, in this order. docs/api.md says when.
inline constexpr std::string_view kUnknownKeys = "catalog.unknown";
inline constexpr std::string_view kTopKIds = "top_k.ids";
inline constexpr std::string_view kTopKIndices = "top_k.indices";
inline constexpr std::string_view kTopKLengths = "top_k.lengths";

class Plan {
 public:
  struct Output {
    std::string_view name;
    uint32_t columns = 0;
    bool request_only = true;
    bool sequence = false;
    uint32_t padded_length = 0;
    std::optional<uint32_t> head_output;  // its position among the head's, if the head writes it
    bool pooled = false;                  // a step writes to it
  };

  // A group or a key that a graph takes. Without keys, it is an output of the item graph.
  struct HeadInput {
    std::string name;
    std::vector<uint32_t> keys;
    Output shape;  // its `name` is empty; `request_only` is false if the rows are repeated
  };

  // What a head or an item graph takes.
  struct GraphInputs {
    // Those whose values or lengths it takes. A head's start with the outputs of its item graph.
    std::vector<HeadInput> embeddings;
    // The dense features, and the features whose ids it takes as they are.
    std::vector<IdSource> features;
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

  // Plans the outputs that `request` asks for, reusing this plan's memory. The last two arguments
  // are null if the model lacks that graph. The plan points at names in all four.
  absl::Status CompileRequest(const Schema& schema, const Request& request, const GraphInputs* head,
                              const GraphInputs* item_graph);
  // Plans groups and keys, as if the model had no head.
  absl::Status Compile(const Schema& schema, std::span<const std::string_view> names,
                       std::span<const GroupSpec> groups) {
    return CompileRequest(schema, {.outputs = names, .groups = groups}, nullptr, nullptr);
  }
  // Plans one output with a row for each item: the results of `lookups`, and then `more_columns`
  // for those of `item_graph`, which may be null.
  absl::Status CompileItemRow(const Schema& schema, std::span<const uint32_t> lookups,
                              uint32_t more_columns, const GraphInputs* item_graph);
  // Makes this what is left of `whole`, which it points into, without the lookups that are
  // `cached`. The item graph is left out too if `without_item_graph`.
  void Narrow(const Plan& whole, absl::FunctionRef<bool(uint32_t lookup)> cached,
              bool without_item_graph);

  // Given that this plan has the default outputs, returns true if `request` asks for just those.
  bool IsDefaultFor(const Request& request) const;
  // Returns the position of the output that `top_k` ranks by, or past the reply's if there is none.
  size_t FindRanking(const TopK& top_k) const;

  // The outputs of the reply come first. Then come the embeddings of the head, and those of the
  // item graph, if they run.
  std::span<const Output> outputs() const { return outputs_; }
  std::span<const Output> reply_outputs() const { return outputs().first(num_reply_outputs_); }
  std::span<const Step> steps() const { return steps_; }
  // Returns GraphInputs::features for the graphs that run.
  std::span<const IdSource> graph_features() const { return graph_features_; }
  bool uses_head() const { return uses_head_; }
  bool uses_item_graph() const { return uses_item_graph_; }
  // Returns the position among the outputs where the item graph's embeddings start.
  size_t first_item_input() const { return first_item_input_; }
  bool has_sequences() const { return has_sequences_; }

 private:
  void Clear();
  // Ends the plan with the inputs of the graphs that run, and makes the steps.
  absl::Status AddGraphs(const Schema& schema, const GraphInputs* head,
                         const GraphInputs* item_graph);
  absl::Status AddGraph(const Schema& schema, const GraphInputs* graph);
  void DescribeOutputs();
  absl::Status AddReplyOutputs(const Schema& schema, const Request& request, bool has_head);
  absl::Status AddNamed(const Schema& schema, std::string_view name, bool has_head);
  absl::Status AddGroup(const Schema& schema, const GroupSpec& group);
  absl::Status AddOutput(const Schema& schema, std::string_view name,
                         std::span<const uint32_t> keys, bool per_candidate = false);
  absl::Status CheckNamesDiffer();

  std::vector<Output> outputs_;
  size_t num_reply_outputs_ = 0;
  size_t first_item_input_ = 0;
  std::vector<IdSource> graph_features_;
  size_t num_head_features_ = 0;  // The rest of graph_features_ are the item graph's.
  bool uses_head_ = false;
  bool uses_item_graph_ = false;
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
