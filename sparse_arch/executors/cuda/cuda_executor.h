// The GPU backend. This header needs no CUDA toolkit; in a build without one, OpenGpu says so.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/memory/buffer_pool.h"

namespace sparch {

struct GpuOptions {
  // What an executor takes when it starts: on its device, and pinned in RAM.
  size_t device_bytes() const { return slots * (slot_input_bytes + slot_output_bytes); }
  size_t pinned_bytes() const { return slots * slot_input_bytes; }

  // Among those that CUDA_VISIBLE_DEVICES leaves.
  int device = 0;
  // Launches in flight at once, so that one's copies overlap another's kernel.
  int slots = 4;
  // What each slot sets aside. Waiting requests share a launch as far as they fit in these; a
  // larger request runs alone, and the slot grows to hold it.
  size_t slot_input_bytes = size_t{8} << 20;
  size_t slot_output_bytes = size_t{32} << 20;
  // The most that a slot grows to for one request's ids, offsets and weights.
  size_t max_input_bytes = size_t{1} << 30;
  // With this many requests waiting for a slot, Pool blocks, which leaves any further queueing
  // and refusing to the caller.
  size_t max_waiting = 64;
  // Called once if a request meets an error that CUDA cannot recover from in this process. All
  // later requests fail with UNAVAILABLE.
  std::function<void(const absl::Status&)> on_broken;
};

struct Gpu {
  std::string description;
  // Completes on threads of its own. Its Load, and freeing its tables or `output_memory`, make its
  // device the calling thread's current one.
  std::shared_ptr<Executor> executor;
  // Pinned memory for outputs. Any other works too, but copies to it are slower and do not overlap.
  BufferPool::Source output_memory;
};

// Those that CUDA_VISIBLE_DEVICES leaves; 0 if OpenGpu would say why there is none.
int CountGpus();

// Fails with the reason if there is no driver, no such device, or no code for it.
absl::StatusOr<Gpu> OpenGpu(const GpuOptions& options = {});

}  // namespace sparch
