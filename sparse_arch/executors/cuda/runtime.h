// Wraps the CUDA runtime in statuses and RAII. CUDA's current device is per thread, so each
// function that takes a `device` selects it first.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "sparch/memory.h"

namespace sparch::cuda {

absl::Status Check(cudaError_t error, std::string_view call);

absl::Status UseDevice(int device);

absl::StatusOr<size_t> FreeMemory(int device);

// Returns RESOURCE_EXHAUSTED, with the sizes needed and free, unless `bytes` are free.
absl::Status CheckFreeMemory(int device, size_t bytes, std::string_view purpose);

// The caller must wait for all work that uses this memory before freeing it.
absl::StatusOr<Memory> AllocateOnDevice(int device, size_t bytes, std::string_view purpose);
absl::StatusOr<Memory> AllocatePinned(int device, size_t bytes);

// Falls back to pageable memory, which is only slower. If pinning failed because the device is
// broken, the request's launch will report that.
absl::StatusOr<Memory> AllocatePinnedIfPossible(int device, size_t bytes);

class Stream {
 public:
  static absl::StatusOr<Stream> Create(int device);

  cudaStream_t get() const { return stream_.get(); }

  // These two require the stream's device to be current.
  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes, cudaMemcpyKind kind) const;
  absl::Status Wait() const;

 private:
  explicit Stream(std::shared_ptr<CUstream_st> stream) : stream_(std::move(stream)) {}

  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace sparch::cuda
