// The CUDA runtime with statuses and ownership.
//
// The current device belongs to a thread, and these are used from many, so each that depends on
// it sets it first.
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

// RESOURCE_EXHAUSTED, with the bytes needed and free, unless `bytes` are free.
absl::Status CheckFreeMemory(int device, size_t bytes, std::string_view purpose);

// No work may be using these when they are freed.
absl::StatusOr<Memory> AllocateOnDevice(int device, size_t bytes, std::string_view purpose);
absl::StatusOr<Memory> AllocatePinned(int device, size_t bytes);

// Else pageable memory, which is only slower. If the cause is a broken device, the request then
// reaches a slot, which finds that out.
absl::StatusOr<Memory> AllocatePinnedIfPossible(int device, size_t bytes);

class Stream {
 public:
  static absl::StatusOr<Stream> Create(int device);

  cudaStream_t get() const { return stream_.get(); }

  // For these, the stream's device must be current.
  absl::Status Copy(std::byte* to, const std::byte* from, size_t bytes, cudaMemcpyKind kind) const;
  absl::Status Wait() const;

 private:
  explicit Stream(std::shared_ptr<CUstream_st> stream) : stream_(std::move(stream)) {}

  std::shared_ptr<CUstream_st> stream_;
};

}  // namespace sparch::cuda
