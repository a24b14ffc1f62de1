#include "sparse_arch/executors/cuda/runtime.h"

#include <atomic>
#include <cstdio>

#include "base/text.h"

namespace sparch::cuda {
namespace {

// Logs a failure that cannot be returned. Only the first is logged, as a broken GPU has thousands.
void LogFirstFailure(const absl::Status& status) {
  static std::atomic<bool> reported = false;
  if (!status.ok() && !reported.exchange(true))
    std::fprintf(stderr, "sparch: %s\n", status.ToString().c_str());
}

template <typename Handle>
auto Deleter(int device, cudaError_t (*release)(Handle), const char* call) {
  return [=](Handle handle) {
    // The release is attempted even if the device cannot be selected.
    const cudaError_t selected = cudaSetDevice(device);
    const cudaError_t released = release(handle);
    const cudaError_t error = released != cudaSuccess ? released : selected;
    if (error != cudaErrorCudartUnloading) LogFirstFailure(Check(error, call));
  };
}

absl::Status OutOfMemory(int device, size_t needed, size_t free, std::string_view purpose) {
  return absl::ResourceExhaustedError(
      Cat("GPU ", device, " has too little memory for ", purpose, ": ", needed, " bytes (",
          FormatBytes(needed), ") are needed, and ", free, " (", FormatBytes(free), ") are free"));
}

}  // namespace

absl::Status Check(cudaError_t error, std::string_view call) {
  if (error == cudaSuccess) return absl::OkStatus();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kUnavailable,
          Cat(call, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")")};
}

absl::Status UseDevice(int device) { return Check(cudaSetDevice(device), "cudaSetDevice"); }

absl::StatusOr<size_t> FreeMemory(int device) {
  size_t free = 0;
  size_t total = 0;
  absl::Status status = UseDevice(device);
  if (status.ok()) status = Check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  if (!status.ok()) return status;
  return free;
}

absl::Status CheckFreeMemory(int device, size_t bytes, std::string_view purpose) {
  const absl::StatusOr<size_t> free = FreeMemory(device);
  if (!free.ok()) return free.status();
  return bytes <= *free ? absl::OkStatus() : OutOfMemory(device, bytes, *free, purpose);
}

absl::StatusOr<Memory> AllocateOnDevice(int device, size_t bytes, std::string_view purpose) {
  if (auto status = UseDevice(device); !status.ok()) return status;
  void* memory = nullptr;
  const absl::Status status = Check(cudaMalloc(&memory, bytes), "cudaMalloc");
  if (status.ok())
    return Memory(static_cast<std::byte*>(memory), Deleter(device, cudaFree, "cudaFree"));
  const absl::StatusOr<size_t> free = FreeMemory(device);
  return absl::IsResourceExhausted(status) && free.ok() ? OutOfMemory(device, bytes, *free, purpose)
                                                        : status;
}

absl::StatusOr<Memory> AllocatePinned(int device, size_t bytes) {
  void* memory = nullptr;
  absl::Status status = UseDevice(device);
  if (status.ok())
    status = Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable), "cudaHostAlloc");
  if (!status.ok()) return status;
  return Memory(static_cast<std::byte*>(memory), Deleter(device, cudaFreeHost, "cudaFreeHost"));
}

absl::StatusOr<Memory> AllocatePinnedIfPossible(int device, size_t bytes) {
  absl::StatusOr<Memory> pinned = AllocatePinned(device, bytes);
  LogFirstFailure(pinned.status());
  return pinned.ok() ? pinned : AllocatePages(bytes);
}

absl::StatusOr<Stream> Stream::Create(int device) {
  cudaStream_t stream = nullptr;
  absl::Status status = UseDevice(device);
  if (status.ok()) {
    status = Check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
                   "cudaStreamCreateWithFlags");
  }
  if (!status.ok()) return status;
  return Stream({stream, Deleter(device, cudaStreamDestroy, "cudaStreamDestroy")});
}

absl::Status Stream::Copy(std::byte* to, const std::byte* from, size_t bytes,
                          cudaMemcpyKind kind) const {
  return Check(cudaMemcpyAsync(to, from, bytes, kind, get()), "cudaMemcpyAsync");
}

absl::Status Stream::Wait() const {
  return Check(cudaStreamSynchronize(get()), "cudaStreamSynchronize");
}

}  // namespace sparch::cuda
