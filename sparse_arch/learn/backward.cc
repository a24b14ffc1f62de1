#include "sparse_arch/learn/backward.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/status.h"
#include "sparse_arch/pipeline/stages.h"

namespace sparch {
namespace {

// One use of a row by a bag. Its key numbers the rows of all tables consecutively.
struct Use {
  uint64_t key;
  const float* gradient;  // The gradient of the bag.
  float weight;
};

// The sort is stable, so that a row's gradients are added in the request's order.
void RadixSort(std::vector<Use>& uses, int bits) {
  constexpr int kDigitBits = 11;
  std::vector<Use> sorted(uses.size());
  for (int shift = 0; shift < bits; shift += kDigitBits) {
    const auto digit = [shift](const Use& use) { return (use.key >> shift) % (1 << kDigitBits); };
    std::vector<size_t> starts(1 << kDigitBits);
    for (const Use& use : uses) ++starts[digit(use)];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
    for (const Use& use : uses) sorted[starts[digit(use)]++] = use;
    uses.swap(sorted);
  }
}

class BackwardPass {
 public:
  explicit BackwardPass(const Model& model) : schema_(model.schema), first_keys_{0}, state_(model) {
    for (const TableInfo& table : schema_.tables)
      first_keys_.push_back(first_keys_.back() + static_cast<uint64_t>(table.rows));
  }

  absl::StatusOr<std::vector<RowGradients>> Run(const Request& request,
                                                std::span<const float> gradients) {
    absl::Status status = Forward(request);
    if (status.ok()) status = SplitByOutput(gradients);
    if (!status.ok()) return status;
    for (size_t step = 0; step < state_.bags.size(); ++step)
      AddUses(state_.plan->steps()[step], state_.bags[step]);
    RadixSort(uses_, static_cast<int>(std::bit_width(first_keys_.back())));
    return SumByRow();
  }

 private:
  // Checks the request and resolves its ids, exactly as serving does.
  absl::Status Forward(const Request& request) {
    if (request.top_k.k != 0) return Invalid("a gradient step cannot go through a top k");
    const auto from_head = [&](std::string_view name) {
      return schema_.head_output_index.Find(name).has_value();
    };
    if (std::ranges::any_of(request.outputs, from_head) ||
        (!schema_.head_outputs.empty() && request.outputs.empty() && request.groups.empty())) {
      return Invalid(
          "a gradient step cannot go through the head; name groups or keys as the outputs");
    }
    Result result;
    result.Reset(schema_.features.size());
    state_.request = request;
    state_.request.output_type = DataType::kFp32;
    state_.request.top_k = {};
    state_.result = &result;
    const absl::Status status = CheckRequest(state_);
    return status.ok() ? ResolveIds(state_) : status;
  }

  absl::Status SplitByOutput(std::span<const float> gradients) {
    size_t total = 0;
    std::string shapes;
    for (uint32_t i = 0; i < state_.plan->outputs().size(); ++i) {
      const Plan::Output& output = state_.plan->outputs()[i];
      by_output_.push_back(gradients.data() + std::min(total, gradients.size()));
      const Tensor& shape = state_.layout.values(i).shape;
      const auto rows = static_cast<size_t>(shape.rows * shape.steps);
      total += rows * output.columns;
      if (i < 8)
        shapes += Cat(i > 0 ? ", " : "", Quote(output.name), " [", rows, ", ", output.columns, "]");
    }
    if (total == gradients.size()) return absl::OkStatus();
    return Invalid("there are ", gradients.size(), " gradients, but the outputs have ", total,
                   " values: ", shapes);
  }

  // Returns each bag's gradient. This is the sum over the outputs that contain the bag, and over
  // the candidates that it was repeated for.
  std::span<const float> BagGradients(const Plan::Step& step, uint32_t bags) {
    const Lookup& lookup = schema_.lookups[step.lookup];
    const size_t dim = schema_.tables[lookup.table].dim;
    const std::span<float> sums = state_.arena.Allocate<float>(bags * dim);
    std::ranges::fill(sums, 0);
    for (const Plan::Place& place : step.places) {
      const Plan::Output& output = state_.plan->outputs()[place.output];
      const bool repeated = schema_.features[lookup.feature].request_only && !output.request_only;
      const auto first_row = [&](uint32_t bag) {
        return repeated ? state_.inputs.first_candidates()[bag] : bag;
      };
      for (uint32_t bag = 0; bag < bags; ++bag) {
        for (size_t row = first_row(bag); row < first_row(bag + 1); ++row) {
          const float* gradient = by_output_[place.output] + row * output.columns + place.column;
          for (size_t c = 0; c < dim; ++c) sums[bag * dim + c] += gradient[c];
        }
      }
    }
    return sums;
  }

  void AddUses(const Plan::Step& step, Bags bags) {
    const Lookup& lookup = schema_.lookups[step.lookup];
    const TableInfo& table = schema_.tables[lookup.table];
    if (!table.is_mutable) return;
    if (lookup.pooling == Pooling::kNone)
      bags = SequenceAsBags(bags, lookup.padded_length, state_.arena);
    const std::span<const float> gradients = BagGradients(step, bags.num_bags);
    for (uint32_t bag = 0; bag < bags.num_bags; ++bag) {
      const auto divisor =
          static_cast<float>(lookup.pooling == Pooling::kMean ? BagLength(bags, bag) : 1);
      for (uint32_t i = BagStart(bags, bag); i < BagStart(bags, bag + 1); ++i) {
        const int64_t row = IdAt(bags, i);
        if (row == kSkippedId) continue;
        uses_.push_back({first_keys_[lookup.table] + static_cast<uint64_t>(row),
                         &gradients[size_t{bag} * table.dim],
                         (bags.weights != nullptr ? bags.weights[i] : 1) / divisor});
      }
    }
  }

  absl::StatusOr<std::vector<RowGradients>> SumByRow() const {
    std::vector<RowGradients> tables;
    size_t table = 0;
    size_t values = 0;
    for (size_t i = 0; i < uses_.size(); ++i) {
      const Use& use = uses_[i];
      while (use.key >= first_keys_[table + 1]) ++table;
      if (tables.empty() || tables.back().table != table) tables.push_back({table});
      RowGradients& out = tables.back();
      const size_t dim = schema_.tables[table].dim;
      if (i == 0 || use.key != uses_[i - 1].key) {
        values += dim;
        if (values * sizeof(float) > kMaxUpdateBytes)
          return Invalid("the step's rows are over an update's limit of ",
                         FormatBytes(kMaxUpdateBytes));
        out.rows.push_back(static_cast<int64_t>(use.key - first_keys_[table]));
        out.values.resize(out.values.size() + dim);
      }
      float* sum = &out.values[out.values.size() - dim];
      for (size_t c = 0; c < dim; ++c) sum[c] += use.weight * use.gradient[c];
    }
    return tables;
  }

  const Schema& schema_;
  std::vector<uint64_t> first_keys_;  // Each table's first key, and then the end.
  RequestState state_;
  std::vector<const float*> by_output_;
  std::vector<Use> uses_;
};

}  // namespace

absl::StatusOr<std::vector<RowGradients>> Backward(const Model& model, const Request& request,
                                                   std::span<const float> gradients) {
  return BackwardPass(model).Run(request, gradients);
}

}  // namespace sparch
