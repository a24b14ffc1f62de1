// Device memory is read and written only through __ldg and __stwb. Reads then take the read-only
// path, and the simulator can check every access.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstring>

#include "kernels/pool_task.h"

namespace sparch::cuda {

template <typename T>
__device__ __forceinline__ T LoadStruct(const T* from) {
  static_assert(alignof(T) >= 8);
  uint64_t words[sizeof(T) / 8];
#pragma unroll
  for (size_t i = 0; i < sizeof(T) / 8; ++i)
    words[i] = __ldg(reinterpret_cast<const uint64_t*>(from) + i);
  T value;
  memcpy(static_cast<void*>(&value), words, sizeof(T));
  return value;
}

__device__ __forceinline__ uint32_t LoadBagStart(const Bags& bags, uint32_t bag) {
  return bags.offsets != nullptr ? __ldg(bags.offsets + bag) : bag;
}

__device__ __forceinline__ int64_t LoadId(const Bags& bags, uint32_t position) {
  return bags.id_type == DataType::kInt64 ? __ldg(static_cast<const int64_t*>(bags.ids) + position)
                                          : __ldg(static_cast<const int32_t*>(bags.ids) + position);
}

// Rounds to nearest even.
__device__ __forceinline__ void StoreElement(std::byte* to, DataType type, float value) {
  if (type == DataType::kFp32) {
    __stwb(reinterpret_cast<float*>(to), value);
  } else {
    __stwb(reinterpret_cast<uint16_t*>(to), type == DataType::kFp16
                                                ? __half_as_ushort(__float2half_rn(value))
                                                : __bfloat16_as_ushort(__float2bfloat16_rn(value)));
  }
}

}  // namespace sparch::cuda
