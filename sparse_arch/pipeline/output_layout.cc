#include "sparse_arch/pipeline/output_layout.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"

namespace sparch {

absl::Status OutputLayout::Compute(const Schema& schema, const Plan& plan, const Inputs& inputs,
                                   std::span<const Bags> bags, DataType type,
                                   const Limits& limits) {
  type_ = type;
  slots_.assign(plan.outputs().size(), {});
  if (auto status = MatchSequences(schema, plan, bags); !status.ok()) return status;

  // Summed apart from the offsets, in a type that no request can overflow.
  double wanted = 0;
  size_t end = 0;
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Plan::Output& output = plan.outputs()[i];
    Slot& slot = slots_[i];
    slot.rows = output.request_only ? inputs.requests() : inputs.candidates();
    if (output.sequence) {
      slot.rows =
          output.padded_length > 0 ? slot.rows * output.padded_length : slot.sequence->num_ids;
    }
    if (slot.rows > INT32_MAX)
      return Invalid("output ", Quote(output.name), " would have ", slot.rows,
                     " rows, over the limit of ", INT32_MAX);
    slot.row_stride = output.columns * SizeOf(type);
    slot.offset = end;
    end += OutputAllocator::Aligned(slot.rows * slot.row_stride);
    wanted += static_cast<double>(slot.rows * slot.row_stride);
  }
  pooled_bytes_ = end;
  for (Slot& slot : slots_) {
    if (slot.sequence == nullptr) continue;
    slot.lengths_offset = end;
    end += OutputAllocator::Aligned(slot.sequence->num_bags * sizeof(int32_t));
    wanted += static_cast<double>(slot.sequence->num_bags * sizeof(int32_t));
  }
  total_bytes_ = end;
  if (wanted > static_cast<double>(limits.max_output_bytes)) {
    return Invalid(
        "the outputs would take ",
        OverLimit(static_cast<uint64_t>(std::min(wanted, 1e19)), limits.max_output_bytes),
        "; send fewer candidates, or ask for fewer outputs or half precision");
  }
  return absl::OkStatus();
}

absl::Status OutputLayout::MatchSequences(const Schema& schema, const Plan& plan,
                                          std::span<const Bags> bags) {
  agrees_with_.resize(bags.size());
  std::iota(agrees_with_.begin(), agrees_with_.end(), 0);
  const auto root = [this](size_t step) {
    while (agrees_with_[step] != step) step = agrees_with_[step] = agrees_with_[agrees_with_[step]];
    return step;
  };
  for (size_t step = 0; step < bags.size(); ++step) {
    const Lookup& lookup = schema.lookups[plan.steps()[step].lookup];
    if (lookup.pooling != Pooling::kNone) continue;
    for (const Plan::Place& place : plan.steps()[step].places) {
      Slot& slot = slots_[place.output];
      if (slot.sequence == nullptr) slot = {.sequence = &bags[step], .feature = lookup.feature};
      const size_t other = root(static_cast<size_t>(slot.sequence - bags.data()));
      if (other == root(step)) continue;
      agrees_with_[root(step)] = other;
      for (uint32_t bag = 0; bag < bags[step].num_bags; ++bag) {
        if (BagLength(bags[step], bag) == BagLength(*slot.sequence, bag)) continue;
        return Invalid("features ", Quote(schema.features[slot.feature].name), " and ",
                       Quote(schema.features[lookup.feature].name), " share the sequence output ",
                       Quote(plan.outputs()[place.output].name), ", but bag ", bag, " has lengths ",
                       BagLength(*slot.sequence, bag), " and ", BagLength(bags[step], bag));
      }
    }
  }
  return absl::OkStatus();
}

void OutputLayout::Publish(const Plan& plan, Result& result) const {
  size_t name_bytes = 0;
  for (const Plan::Output& output : plan.outputs()) {
    name_bytes += output.name.size() + kLengthsSuffix.size();
  }
  result.names.resize(name_bytes);
  char* next_name = result.names.data();
  std::byte* base = result.lease.bytes().data();
  for (size_t i = 0; i < slots_.size(); ++i) {
    const Plan::Output& output = plan.outputs()[i];
    const Slot& slot = slots_[i];
    const char* name = next_name;
    next_name =
        std::ranges::copy(kLengthsSuffix, std::ranges::copy(output.name, next_name).out).out;
    result.outputs.push_back({.name = {name, output.name.size()},
                              .type = type_,
                              .rows = static_cast<int64_t>(slot.rows),
                              .columns = output.columns,
                              .data = {base + slot.offset, slot.rows * slot.row_stride},
                              .per_candidate = !output.request_only,
                              .sequence = output.sequence});
    if (slot.sequence == nullptr) continue;
    if (output.padded_length > 0) {
      Tensor& padded = result.outputs.back();
      padded.rank = 3;
      padded.rows = slot.sequence->num_bags;
      padded.steps = output.padded_length;
    }

    const std::span lengths(reinterpret_cast<int32_t*>(base + slot.lengths_offset),
                            slot.sequence->num_bags);
    for (uint32_t bag = 0; bag < lengths.size(); ++bag) {
      lengths[bag] = static_cast<int32_t>(BagLength(*slot.sequence, bag));
    }
    result.outputs.push_back({.name = {name, output.name.size() + kLengthsSuffix.size()},
                              .type = DataType::kInt32,
                              .rank = 1,
                              .rows = slot.sequence->num_bags,
                              .data = std::as_bytes(lengths),
                              .per_candidate = !output.request_only});
  }
}

}  // namespace sparch
