// Settings of glibc's malloc. They hold for the whole process, so only main() calls these.
#pragma once

namespace sparch {

// Stops malloc from handing freed memory back to the kernel at once. gRPC allocates and frees
// buffers for every message, and faulting those in again takes longer than the lookup.
void KeepFreedMemory();

// Each arena keeps the most that it ever held. With the usual eight for each of the host's cores,
// resident memory creeps up for as long as threads take turns at the large jobs. A limit that the
// environment sets is left as it is.
void LimitArenas(int arenas);

}  // namespace sparch
