// Packs the work of one launch into one buffer, as the kernel is to find it on the device.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cuda/pool.h"
#include "sparse_arch/executors/executor.h"

namespace sparch::cuda {

// The room that works take in a launch.
struct Footprint {
  Footprint& operator+=(const Footprint& other);
  size_t input_bytes() const;

  size_t tasks = 0;
  size_t tiles = 0;
  size_t data_bytes = 0;  // ids, offsets, weights, destinations and gathered rows
  size_t output_bytes = 0;
};

// Not thread-safe. It allocates nothing once warm.
class Packer {
 public:
  static Footprint Measure(const Work& work);

  // Starts a launch of works that add up to `total`. `host` is to be copied to `device`.
  void Begin(const Footprint& total, std::byte* host, const std::byte* device,
             std::byte* device_outputs);

  // Returns where the device will put what belongs in work.outputs.
  std::byte* Add(const Work& work);

  const Launch& launch() const { return launch_; }
  // How much of `host` is in use.
  size_t packed_bytes() const { return data_end_; }

 private:
  // The same memory on both sides.
  template <typename T>
  struct Mirror {
    T* host;
    const T* device;
  };

  template <typename T>
  Mirror<T> Reserve(size_t count);
  // Null stays null.
  template <typename T>
  const T* Copy(const T* from, size_t count);
  TableView PackGathered(const TableView& table);
  PoolTask PackTask(const PoolTask& task, const Work& work, std::byte* outputs);

  std::byte* host_ = nullptr;
  const std::byte* device_ = nullptr;
  size_t data_end_ = 0;
  std::byte* next_outputs_ = nullptr;
  PoolTask* tasks_ = nullptr;
  Tile* tiles_ = nullptr;
  uint32_t num_tasks_ = 0;
  Launch launch_;
  std::vector<std::pair<const std::byte*, TableView>> gathered_;  // of this work, by host address
};

}  // namespace sparch::cuda
