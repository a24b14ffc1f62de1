#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparch/memory.h"
#include "sparse_arch/executors/executor.h"

namespace sparch::server {

// Holds the devices on which the server keeps tables and pools from them.
struct Devices {
  std::string description;  // for the log
  std::shared_ptr<Executor> cpu;
  std::vector<std::shared_ptr<Executor>> gpus;
  BufferPool::Source output_memory = AllocatePages;
  bool pinned_outputs = false;
};

// `choice` is "auto", "cpu" or "cuda". `on_broken` is called, during a request, if a GPU fails for
// good.
absl::StatusOr<Devices> OpenDevices(const std::string& choice, int cores,
                                    const std::function<void(const absl::Status&)>& on_broken);

}  // namespace sparch::server
