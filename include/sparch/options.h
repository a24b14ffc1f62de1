// The options that an engine is loaded with.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "sparch/context.h"
#include "sparch/limits.h"

namespace sparch {

class Executor;
class MemoryLimit;
class OutputAllocator;
class RowStore;
struct Table;

// Says where one column shard of a table lives.
struct Placement {
  // The executor that pools from the shard. Null means EngineOptions::executor.
  std::shared_ptr<Executor> executor;
  // If set, the rows are not loaded, and each request fetches those that it needs from this store.
  std::shared_ptr<RowStore> store;
  // If set, another engine has already loaded the same rows on this executor. They are shared
  // instead of being read again.
  const Table* shared = nullptr;
  // The width of the shard, which starts where the previous one ends. 0 means all remaining
  // columns.
  uint32_t columns = 0;
};

struct EngineOptions {
  Limits limits;
  // Pools from tables in RAM and in stores. Null means the CPU, on the calling thread alone.
  std::shared_ptr<Executor> executor;
  // Executors from OpenGpu. The config's `gpu` is a position in this list. Tables are placed on
  // these before RAM is used.
  std::vector<std::shared_ptr<Executor>> gpus;
  // If not empty, this lists the shards of each table, and overrides the config and the planner.
  std::vector<std::vector<Placement>> placements;
  // Holds the rows that requests fetch from stores. Null means each request's own allocator.
  std::shared_ptr<OutputAllocator> gather_memory;
  // The default for Context::resume. If both are empty, a request that has waited goes on
  // computing on the thread of the store, the GPU or the update.
  Resume defer;
  // Holds a request's rewritten ids and repeated inputs. Null means a pool without a cap.
  std::shared_ptr<OutputAllocator> scratch_memory;
  // Holds the tensors between the operators of the head. Null means the same pool.
  std::shared_ptr<OutputAllocator> head_memory;
  // If set, updates, id maps that grow and the buffers of stores are reserved against it.
  std::shared_ptr<MemoryLimit> memory_limit;
  // The RAM for keeping what has been computed for the items of a catalog. By default the config
  // or the planner chooses. With `placements`, the default is none.
  std::optional<size_t> item_cache_bytes;
  // If set, another engine has already loaded the records of the same catalog. They are shared.
  const Table* shared_catalog = nullptr;
};

}  // namespace sparch
