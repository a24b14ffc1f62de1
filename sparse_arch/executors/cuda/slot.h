#pragma once

#include <memory>
#include <span>
#include <vector>

#include "sparse_arch/executors/cuda/packer.h"
#include "sparse_arch/executors/cuda/runtime.h"

namespace sparch::cuda {

// A stream and its memory, for one launch at a time: one copy in, the kernel, and one copy out for
// each work, straight into that work's outputs. Not thread-safe.
class Slot {
 public:
  // With room for that many bytes and works.
  static absl::StatusOr<std::unique_ptr<Slot>> Create(int device, size_t input_bytes,
                                                      size_t output_bytes, size_t works);

  // Runs `works`, which add up to `total`, growing if it must, and waits for them. If it fails,
  // call Settle before the works' memory is given up.
  absl::Status Run(std::span<const Work* const> works, const Footprint& total);

  // Waits for whatever a failed Run left going. If this fails too the error is a sticky one: the
  // device has stopped, and is of no more use to this process.
  absl::Status Settle() const;

 private:
  Slot(int device, Stream stream) : device_(device), stream_(std::move(stream)) {}

  absl::Status Grow(size_t input_bytes, size_t output_bytes);
  absl::Status CopyOut(const Work& work, const std::byte* from) const;

  const int device_;
  const Stream stream_;
  Memory pinned_inputs_;
  Memory inputs_;
  Memory outputs_;
  size_t input_bytes_ = 0;
  size_t output_bytes_ = 0;
  Packer packer_;
  std::vector<const std::byte*> results_;  // per work, on the device
};

}  // namespace sparch::cuda
