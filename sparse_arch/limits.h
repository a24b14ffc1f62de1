#pragma once

#include <cstddef>
#include <cstdint>

namespace sparch {

// The most that one Request may hold or ask for. More is INVALID_ARGUMENT, before any memory is
// taken for it.
struct Limits {
  // Of candidates over all ranking requests, and of ranking requests.
  int32_t max_candidates = 1'000'000;
  // Of all outputs together.
  size_t max_output_bytes = size_t{1} << 30;
  // Of the distinct rows that it needs from SSD and Redis.
  size_t max_gathered_bytes = size_t{1} << 30;
};

// Of ids in one keyed jagged tensor.
inline constexpr size_t kMaxIds = size_t{1} << 30;
// Of the columns of a table or an output.
inline constexpr uint32_t kMaxColumns = 1 << 24;
// Of one table, so that sums of sizes cannot overflow.
inline constexpr uint64_t kMaxTableBytes = uint64_t{1} << 50;
// Of an update's file.
inline constexpr uint64_t kMaxUpdateBytes = uint64_t{1} << 30;
// Of places that a model's or a request's outputs put the results of lookups.
inline constexpr size_t kMaxPlaces = 1'000'000;
// Of the candidates of one ranking request that goes through a head.
inline constexpr int32_t kMaxHeadCandidates = 1 << 16;
// Of any name in a model.
inline constexpr size_t kMaxNameBytes = 1024;

}  // namespace sparch
