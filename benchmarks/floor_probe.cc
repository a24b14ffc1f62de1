#include "benchmarks/floor_probe.h"

#include <array>
#include <cstring>

#include "kernels/cpu/prefetch.h"

namespace sparch {
namespace {

// This bit marks the rows that the kernel would not prefetch either.
constexpr uint64_t kInCache = uint64_t{1} << 63;

cpu::Extent Unpack(uint64_t row) { return {row << 16 >> 16, (row & ~kInCache) >> 48}; }

uint64_t Touch(cpu::Extent row) {
  const auto* bytes =
      reinterpret_cast<const uint8_t*>(row.address);  // NOLINT(performance-no-int-to-ptr)
  uint64_t sum = bytes[row.size - 1];
  for (size_t at = 0; at < row.size; at += cpu::kCacheLine) sum += bytes[at];
  return sum;
}

}  // namespace

FloorProbe::FloorProbe(const Work& work) : output_bytes_(work.outputs.size()) {
  for (const PoolTask& task : work.tasks) {
    const uint64_t size = RowBytes(task.table.format, task.table.dim);
    const uint64_t flag = cpu::StaysInCache(task.table, task.bags.num_ids) ? kInCache : 0;
    for (uint32_t i = 0; i < task.bags.num_ids; ++i) {
      rows_.push_back(cpu::RowAddress(task.table, IdAt(task.bags, i)) | size << 48 | flag);
    }
  }
}

uint64_t FloorProbe::Run(int variant, std::byte* out) const {
  const size_t depth = std::array<size_t, 4>{24, 48, 96, 192}.at(variant / 2);
  // Either a line is written for each row read, so that the two overlap, or all are written after.
  const size_t interleaved =
      variant % 2 == 0 ? std::min(rows_.size(), output_bytes_ / cpu::kCacheLine) : 0;
  const std::span<const uint64_t> rows = rows_;
  uint64_t sum = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + depth < rows.size() && rows[i + depth] < kInCache)
      cpu::Prefetch(Unpack(rows[i + depth]));
    sum += Touch(Unpack(rows[i]));
    if (i < interleaved) std::memset(out + i * cpu::kCacheLine, 1, cpu::kCacheLine);
  }
  std::memset(out + interleaved * cpu::kCacheLine, 1,
              output_bytes_ - interleaved * cpu::kCacheLine);
  return sum;
}

}  // namespace sparch
