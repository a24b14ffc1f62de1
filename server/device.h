#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "sparse_arch/executors/executor.h"
#include "sparse_arch/memory/buffer_pool.h"

namespace sparch::server {

// Where the server keeps tables and pools.
struct Device {
  std::string name;         // for metrics
  std::string description;  // for the log
  std::shared_ptr<Executor> executor;
  BufferPool::Source output_memory = AllocatePages;
  // Freeing pinned memory stalls the whole GPU, so there it is all kept.
  size_t max_idle_output_bytes = BufferPool::kUsualIdleBytes;
  bool tables_in_host_memory = true;
};

// `choice` is "auto", "cpu" or "cuda". `on_broken` is called, during a request, if the device fails
// for good.
absl::StatusOr<Device> OpenDevice(const std::string& choice, int cores,
                                  std::function<void(const absl::Status&)> on_broken);

}  // namespace sparch::server
