// Packs the inputs of one launch into one buffer, so that a single copy takes them to the device.
#pragma once

#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "kernels/cuda/pool.h"
#include "sparse_arch/executors/executor.h"

namespace sparch::cuda {

// The buffer space that one or more requests take in a launch.
struct LaunchSize {
  LaunchSize& operator+=(const LaunchSize& other);
  size_t input_bytes() const;

  size_t tasks = 0;
  size_t tiles = 0;
  size_t data_bytes = 0;  // ids, offsets, weights, destinations and gathered rows
  size_t output_bytes = 0;
};

// Not thread-safe. It allocates nothing once it is warm.
class Packer {
 public:
  static LaunchSize Measure(const Work& work);

  // Starts a launch of the size `total`. The caller will copy `host` to `device`.
  void Begin(const LaunchSize& total, std::byte* host, const std::byte* device,
             std::byte* device_outputs);

  // Returns the device address that corresponds to work.outputs.
  std::byte* Add(const Work& work);

  const Launch& launch() const { return launch_; }
  // Returns the number of bytes of `host` that are in use.
  size_t packed_bytes() const { return data_end_; }

 private:
  // The addresses of one array before and after the copy to the device.
  template <typename T>
  struct Addresses {
    T* host;
    const T* device;
  };

  template <typename T>
  Addresses<T> Reserve(size_t count);
  // Returns the device address of the copy, or null if `from` is null.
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
  std::vector<std::pair<const std::byte*, TableView>> gathered_;  // keyed by host address
};

}  // namespace sparch::cuda
