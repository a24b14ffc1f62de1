// What an engine is loaded with.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "sparse_arch/limits.h"

namespace sparch {

class Executor;
class OutputAllocator;
class RowStore;
struct Table;

// Where some columns of a table live.
struct Placement {
  // Pools from them. Null means the engine's own executor.
  std::shared_ptr<Executor> executor;
  // If set, the rows are not loaded: each batch gathers those it needs.
  std::shared_ptr<RowStore> store;
  // If set, the same rows as another engine has on this executor. They are shared, and not read.
  const Table* shared = nullptr;
  // How many follow those of the placement before. 0 is all the rest.
  uint32_t columns = 0;
};

struct EngineOptions {
  Limits limits;
  // For tables in RAM and in stores. Null means the CPU, on the calling thread alone.
  std::shared_ptr<Executor> executor;
  // From OpenGpu, numbered as the config's `gpu` is. The planner fills them first.
  std::vector<std::shared_ptr<Executor>> gpus;
  // Instead of the config and the planner: the placements of each table, by its position.
  std::vector<std::vector<Placement>> placements;
  // For the rows that runs gather from stores. Null means each run's own allocator.
  std::shared_ptr<OutputAllocator> gather_memory;
  // Runs a task soon, on another thread. With it, nothing is computed on a device's or a store's.
  std::function<void(std::function<void()>)> defer;
};

}  // namespace sparch
