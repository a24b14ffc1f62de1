// The devices that hold tables and pool from them. Pass their executors in EngineOptions.
//
// CountGpus and OpenGpu are in the library sparch::gpu. This header needs no CUDA toolkit, and in a
// build without one OpenGpu returns an error that says so.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparch/memory.h"

namespace sparch {

class Executor;

// Returns an executor that keeps tables in RAM and pools on the calling thread. With more than one
// core, a large request also uses the cores that no other caller is using, and loading uses all.
std::shared_ptr<Executor> MakeCpuExecutor(int cores = 1);

struct GpuOptions {
  // These two return the memory that an executor takes when it starts, on its device and in RAM.
  size_t device_bytes() const { return slots * (slot_input_bytes + slot_output_bytes); }
  size_t pinned_bytes() const { return slots * slot_input_bytes; }

  // The position of the GPU among those that CUDA_VISIBLE_DEVICES allows.
  int device = 0;
  // The number of launches in flight at once. One launch's copies overlap another's kernel.
  int slots = 4;
  // The memory that each slot reserves. Waiting requests share a launch as far as they fit in
  // these; a larger request runs alone, and the slot grows to hold it.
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
  // It completes requests on threads of its own. Loading a table, and freeing a table or
  // `output_memory`, make its GPU the calling thread's current CUDA device.
  std::shared_ptr<Executor> executor;
  // Allocates pinned memory for outputs. Other memory works too, but copies to it are slower.
  BufferPool::Source output_memory;
};

// Counts the GPUs that CUDA_VISIBLE_DEVICES allows. If it returns 0, OpenGpu gives the reason.
int CountGpus();

// Fails with the reason if there is no driver, no such device, or no code for it.
absl::StatusOr<Gpu> OpenGpu(const GpuOptions& options = {});

}  // namespace sparch
