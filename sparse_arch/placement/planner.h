// Decides where tables live. It reads no rows and needs no device. The rules are in
// docs/placement.md.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sparse_arch/tables/info.h"

namespace sparch {

struct ModelFolder;

struct ShardPlan {
  Columns columns;
  Home home;                // never kAuto, and with its GPU
  size_t weight_bytes = 0;  // there
  // In RAM, for a store.
  size_t cache_bytes = 0;
  size_t index_bytes = 0;
};

struct TablePlan {
  std::vector<ShardPlan> shards;
  size_t id_map_bytes = 0;
  double lookups = 0;  // in a usual request
};

// What there is room for.
struct Capacity {
  // What each has free once its executor has started.
  std::vector<size_t> gpus;
  size_t ram = SIZE_MAX;
  // The most that caches get together, if the config does not size them.
  size_t caches = 0;
  // Whether these rows are there already, and so take no more room.
  std::function<bool(size_t table, const ShardPlan&)> is_loaded;
};

struct MemoryPlan {
  bool fits() const { return shortfalls.empty(); }
  // "cpu is short of 2 GiB. Ways out: ...", if it does not fit.
  std::string Explain() const;

  struct Shortfall {
    Home home;
    size_t bytes;
  };

  std::vector<TablePlan> tables;
  // What the model adds: in RAM, with its id maps, caches, indexes and head; and on each GPU.
  size_t ram_bytes = 0;
  std::vector<size_t> gpu_bytes;
  std::vector<Shortfall> shortfalls;
  std::vector<std::string> ways_out;
};

constexpr size_t UsualCacheBytes(size_t ram) { return ram / 4; }

// What is left free on a GPU, for requests that outgrow their buffers and the driver's rounding.
constexpr size_t GpuHeadroom(size_t free_bytes) {
  return std::min(free_bytes / 16, size_t{1} << 30);
}

// Fails only if the config names a GPU that is not there. With no GPU at all, what the config
// places on one goes to RAM.
absl::StatusOr<MemoryPlan> PlanMemory(const ModelFolder& folder, const Capacity& capacity);

}  // namespace sparch
