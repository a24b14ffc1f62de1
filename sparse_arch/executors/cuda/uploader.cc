#include "sparse_arch/executors/cuda/uploader.h"

#include <algorithm>

#include "kernels/cuda/device_rows.h"

namespace sparch::cuda {
namespace {

constexpr size_t kChunkBytes = size_t{2} << 20;

}  // namespace

size_t DeviceBytes(const TableInfo& table) {
  return static_cast<size_t>(table.rows) * DeviceStride(table.format, table.dim);
}

absl::StatusOr<Table> Uploader::Upload(const TableFile& file) {
  const TableInfo& info = file.info();
  const size_t stride = DeviceStride(info.format, info.dim);
  const size_t chunk_rows = std::max<size_t>(kChunkBytes / std::max(stride, info.stride), 1);
  for (Chunk& chunk : chunks_) {
    if (auto status = Prepare(chunk, std::max(kChunkBytes, stride)); !status.ok()) return status;
  }
  absl::StatusOr<Memory> memory = AllocateOnDevice(device_, DeviceBytes(info), "the table");
  if (!memory.ok()) return memory.status();

  absl::Status status = CopyRows(file, chunk_rows, memory->get());
  // After a failure too: the memory must not be freed under a copy.
  for (const Chunk& chunk : chunks_) status.Update(chunk.stream->Wait());
  if (!status.ok()) return status;
  return Table{{memory->get(), stride, info.dim, info.format}, *memory, DeviceBytes(info)};
}

absl::Status Uploader::Prepare(Chunk& chunk, size_t bytes) const {
  if (!chunk.stream) {
    absl::StatusOr<Stream> stream = Stream::Create(device_);
    if (!stream.ok()) return stream.status();
    chunk.stream = *std::move(stream);
  }
  if (chunk.bytes >= bytes) return absl::OkStatus();
  absl::StatusOr<Memory> pinned = AllocatePinned(device_, bytes);
  if (!pinned.ok()) return pinned.status();
  chunk.pinned = *std::move(pinned);
  chunk.bytes = bytes;
  return absl::OkStatus();
}

absl::Status Uploader::CopyRows(const TableFile& file, size_t chunk_rows, std::byte* to) {
  const TableInfo& info = file.info();
  const auto rows = static_cast<size_t>(info.rows);
  const size_t stride = DeviceStride(info.format, info.dim);
  for (size_t first = 0; first < rows; first += chunk_rows) {
    const Chunk& chunk = chunks_[first / chunk_rows % 2];
    const size_t count = std::min(chunk_rows, rows - first);
    as_stored_.resize(count * info.stride);
    absl::Status status = file.ReadRows(static_cast<int64_t>(first), as_stored_);
    if (status.ok()) status = chunk.stream->Wait();
    if (!status.ok()) return status;
    LayRows({as_stored_.data(), info.stride, info.dim, info.format}, count, chunk.pinned.get());
    status = chunk.stream->Copy(to + first * stride, chunk.pinned.get(), count * stride,
                                cudaMemcpyHostToDevice);
    if (!status.ok()) return status;
  }
  return absl::OkStatus();
}

}  // namespace sparch::cuda
