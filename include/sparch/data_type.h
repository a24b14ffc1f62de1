#pragma once

#include <cstddef>
#include <cstdint>

namespace sparch {

// The element types of ids, lengths and outputs.
enum class DataType : uint8_t { kFp32, kFp16, kBf16, kInt32, kInt64 };

constexpr size_t SizeOf(DataType type) {
  if (type == DataType::kInt64) return 8;
  return type == DataType::kFp16 || type == DataType::kBf16 ? 2 : 4;
}

constexpr bool IsInteger(DataType type) {
  return type == DataType::kInt32 || type == DataType::kInt64;
}

}  // namespace sparch
