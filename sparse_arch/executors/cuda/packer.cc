#include "sparse_arch/executors/cuda/packer.h"

#include <algorithm>

#include "kernels/cuda/device_rows.h"

namespace sparch::cuda {
namespace {

// This is the device's cache line, so outputs are as aligned there as in the request's own buffer.
constexpr size_t kOutputAlignment = 128;

template <typename T>
size_t PaddedBytes(size_t count) {
  return RoundUp(count * sizeof(T), kLoadBytes);
}

size_t IdBytes(const Bags& bags) { return bags.num_ids * SizeOf(bags.id_type); }

size_t GatheredBytes(const TableView& table) {
  return table.gathered ? table.num_rows * DeviceStride(table.format, table.dim) : 0;
}

}  // namespace

LaunchSize& LaunchSize::operator+=(const LaunchSize& other) {
  tasks += other.tasks;
  tiles += other.tiles;
  data_bytes += other.data_bytes;
  output_bytes += other.output_bytes;
  return *this;
}

size_t LaunchSize::input_bytes() const {
  return PaddedBytes<PoolTask>(tasks) + PaddedBytes<Tile>(tiles) + data_bytes;
}

// This is an upper bound, because a gathered table is packed once but counted for each task.
LaunchSize Packer::Measure(const Work& work) {
  LaunchSize size{.tasks = work.tasks.size(),
                  .output_bytes = RoundUp(work.outputs.size(), kOutputAlignment)};

  for (const PoolTask& task : work.tasks) {
    const Bags& bags = task.bags;
    ForEachTile(task, 0, [&](const Tile& /*tile*/) { ++size.tiles; });
    size.data_bytes += PaddedBytes<std::byte>(IdBytes(bags)) + GatheredBytes(task.table) +
                       PaddedBytes<Destination>(task.num_destinations);
    if (bags.offsets != nullptr) size.data_bytes += PaddedBytes<uint32_t>(bags.num_bags + 1);
    if (bags.weights != nullptr) size.data_bytes += PaddedBytes<float>(bags.num_ids);
    if (task.repeats != nullptr) size.data_bytes += PaddedBytes<uint32_t>(bags.num_bags + 1);
  }
  return size;
}

template <typename T>
Packer::Addresses<T> Packer::Reserve(size_t count) {
  const size_t offset = std::exchange(data_end_, data_end_ + PaddedBytes<T>(count));
  return {reinterpret_cast<T*>(host_ + offset), reinterpret_cast<const T*>(device_ + offset)};
}

template <typename T>
const T* Packer::Copy(const T* from, size_t count) {
  if (from == nullptr) return nullptr;
  const Addresses<T> copy = Reserve<T>(count);
  std::copy_n(from, count, copy.host);
  return copy.device;
}

TableView Packer::PackGathered(const TableView& table) {
  for (const auto& [host, packed] : gathered_) {
    if (host == table.rows) return packed;
  }
  const Addresses<std::byte> rows = Reserve<std::byte>(GatheredBytes(table));
  CopyToDeviceLayout(table, table.num_rows, rows.host);
  const TableView packed = {rows.device, DeviceStride(table.format, table.dim), table.dim,
                            table.format};
  gathered_.emplace_back(table.rows, packed);
  return packed;
}

void Packer::Begin(const LaunchSize& total, std::byte* host, const std::byte* device,
                   std::byte* device_outputs) {
  host_ = host;
  device_ = device;
  data_end_ = 0;
  next_outputs_ = device_outputs;
  const Addresses<PoolTask> tasks = Reserve<PoolTask>(total.tasks);
  const Addresses<Tile> tiles = Reserve<Tile>(total.tiles);
  tasks_ = tasks.host;
  tiles_ = tiles.host;
  num_tasks_ = 0;
  launch_ = {tasks.device, tiles.device, 0};
}

std::byte* Packer::Add(const Work& work) {
  std::byte* outputs = next_outputs_;
  next_outputs_ += RoundUp(work.outputs.size(), kOutputAlignment);
  gathered_.clear();
  for (const PoolTask& task : work.tasks) {
    ForEachTile(task, num_tasks_, [this](const Tile& tile) { tiles_[launch_.num_tiles++] = tile; });
    tasks_[num_tasks_++] = PackTask(task, work, outputs);
  }
  return outputs;
}

PoolTask Packer::PackTask(const PoolTask& task, const Work& work, std::byte* outputs) {
  const Bags& bags = task.bags;
  PoolTask packed = task;
  packed.bags.ids = Copy(static_cast<const std::byte*>(bags.ids), IdBytes(bags));
  packed.bags.offsets = Copy(bags.offsets, bags.num_bags + 1);
  packed.bags.weights = Copy(bags.weights, bags.num_ids);
  packed.repeats = Copy(task.repeats, bags.num_bags + 1);
  if (task.table.gathered) packed.table = PackGathered(task.table);
  const Addresses<Destination> destinations = Reserve<Destination>(task.num_destinations);
  packed.destinations = destinations.device;
  for (uint32_t d = 0; d < task.num_destinations; ++d) {
    Destination to = task.destinations[d];
    to.base = outputs + (to.base - work.outputs.data());
    destinations.host[d] = to;
  }
  return packed;
}

}  // namespace sparch::cuda
