// Settings of glibc's malloc. They hold for the whole process, so only main() calls these.
#pragma once

namespace sparch {

// Stops malloc from handing freed memory back to the kernel at once. gRPC allocates and frees
// buffers for every message, and faulting those in again takes longer than the lookup.
void KeepFreedMemory();
// Does the same, but each arena keeps at most `bytes` at its end, where malloc_trim cannot free it.
void KeepFreedMemory(int bytes);

// Limits the number of malloc's arenas, unless the environment already does. Each arena keeps the
// most memory that it ever held, so with the default of eight for each core, resident memory grows
// for as long as different threads get the large requests.
void LimitArenas(int arenas);

}  // namespace sparch
