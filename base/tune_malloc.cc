#include "sparch/tune_malloc.h"

#include <malloc.h>

#include <cstdlib>
#include <cstring>

namespace sparch {

void KeepFreedMemory() { KeepFreedMemory(128 << 20); }

void KeepFreedMemory([[maybe_unused]] int bytes) {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, bytes);
#endif
}

void LimitArenas([[maybe_unused]] int arenas) {
#ifdef __GLIBC__
  const char* const tunables = std::getenv("GLIBC_TUNABLES");
  if (tunables != nullptr && std::strstr(tunables, "glibc.malloc.arena_max=") != nullptr) return;
  if (std::getenv("MALLOC_ARENA_MAX") == nullptr) mallopt(M_ARENA_MAX, arenas);
#endif
}

}  // namespace sparch
