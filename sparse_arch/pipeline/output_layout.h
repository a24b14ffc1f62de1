#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernels/pool_task.h"
#include "sparch/limits.h"
#include "sparch/result.h"
#include "sparse_arch/pipeline/inputs.h"
#include "sparse_arch/plan/plan.h"

namespace sparch {

// Where each output lies in a reply's single buffer: first all that kernels write, then the
// lengths of sequences.
class OutputLayout {
 public:
  // `bags` holds the resolved bags of each step of `plan`. Fails if sequences that share an
  // output disagree, or if the outputs pass the limit.
  absl::Status Compute(const Schema& schema, const Plan& plan, const Inputs& inputs,
                       std::span<const Bags> bags, DataType type, const Limits& limits);

  size_t rows(uint32_t output) const { return slots_[output].rows; }
  size_t pooled_bytes() const { return pooled_bytes_; }
  size_t total_bytes() const { return total_bytes_; }

  // `place` in a buffer that starts at `base`.
  Destination Locate(const Plan::Place& place, std::byte* base) const {
    const Slot& slot = slots_[place.output];
    return {base + slot.offset, slot.row_stride, place.column};
  }

  // Lists the outputs in `result`, whose lease is the buffer, and writes the sequences' lengths.
  void Publish(const Plan& plan, Result& result) const;

 private:
  struct Slot {
    size_t rows = 0;
    size_t row_stride = 0;
    size_t offset = 0;
    // For a sequence: its first lookup's bags and feature, and where its lengths go.
    const Bags* sequence = nullptr;
    uint32_t feature = 0;
    size_t lengths_offset = 0;
  };

  absl::Status MatchSequences(const Schema& schema, const Plan& plan, std::span<const Bags> bags);

  std::vector<Slot> slots_;
  // A forest over the steps: those in one tree are known to have the same lengths.
  std::vector<size_t> agrees_with_;
  DataType type_ = DataType::kFp32;
  size_t pooled_bytes_ = 0;
  size_t total_bytes_ = 0;
};

}  // namespace sparch
