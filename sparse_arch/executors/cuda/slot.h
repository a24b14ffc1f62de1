#pragma once

#include <memory>
#include <span>
#include <vector>

#include "sparch/devices.h"
#include "sparse_arch/executors/cuda/packer.h"
#include "sparse_arch/executors/cuda/runtime.h"

namespace sparch::cuda {

// A stream and its buffers, which run one launch at a time. A launch is one copy to the device, the
// kernel, and one copy for each request straight into its outputs. Not thread-safe.
class Slot {
 public:
  static absl::StatusOr<std::unique_ptr<Slot>> Create(const GpuOptions& options);

  // Runs `works`, whose sizes add up to `total`, and waits for them. The buffers grow if needed.
  // After a failure, call Synchronize before freeing the memory that `works` point to.
  absl::Status Run(std::span<const Work* const> works, const LaunchSize& total);

  // Waits for whatever a failed Run left in flight. If this fails too, the CUDA error is sticky,
  // and this process can no longer use the device.
  absl::Status Synchronize() const;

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
  std::vector<const std::byte*> results_;  // each request's outputs on the device
};

}  // namespace sparch::cuda
