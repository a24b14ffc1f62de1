// Tells AddressSanitizer, if it is on, which parts of a block are not handed out.
#pragma once

#include <cstddef>

#include "absl/base/config.h"

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace sparch {

#ifdef ABSL_HAVE_ADDRESS_SANITIZER
inline void Poison(const void* start, size_t bytes) { __asan_poison_memory_region(start, bytes); }
inline void Unpoison(const void* start, size_t bytes) {
  __asan_unpoison_memory_region(start, bytes);
}
#else
inline void Poison(const void* /*start*/, size_t /*bytes*/) {}
inline void Unpoison(const void* /*start*/, size_t /*bytes*/) {}
#endif

}  // namespace sparch
