// The figures that `sparch plan` prints.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "sparse_arch/placement/planner.h"

namespace sparch::cli {

struct PlanReport {
  struct Bytes {
    size_t weights = 0;
    // Nothing if any of it is unknown. Serving never loads it; only a store's rows hold it.
    std::optional<size_t> optimizer = 0;
    size_t id_maps = 0;
    size_t caches = 0;  // with the indexes of databases
    size_t buffers = 0;
    size_t int8_saving = 0;
    size_t int4_saving = 0;
  };

  struct Device {
    Home home;
    Bytes bytes;
    size_t head_bytes = 0;
    size_t key_bytes = 0;
    size_t total = 0;  // all that it holds
    std::optional<size_t> capacity;
    size_t shortfall = 0;
  };

  // `gpus` is the memory of each before the server starts.
  static absl::StatusOr<PlanReport> Make(const ModelFolder& folder, const std::vector<size_t>& gpus,
                                         size_t ram);

  MemoryPlan plan;
  std::vector<Bytes> tables;
  std::vector<Device> devices;
};

}  // namespace sparch::cli
