#pragma once

#include <malloc.h>

namespace sparch {

// Stops malloc from handing freed memory back to the kernel at once. gRPC allocates and frees
// buffers for every message, and faulting those in again takes longer than the lookup. For main().
inline void KeepFreedMemory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
}

}  // namespace sparch
