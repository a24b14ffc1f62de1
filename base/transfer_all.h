#pragma once

#include <sys/types.h>

#include <cerrno>
#include <cstdint>
#include <span>

namespace sparch {

// Calls `transfer`, which works like pread or pwrite, until all of `bytes` is transferred or the
// file ends. Returns the number of bytes transferred, or -1 with errno set.
template <typename Transfer, typename Byte>
ssize_t TransferAll(const Transfer& transfer, int descriptor, uint64_t offset,
                    std::span<Byte> bytes) {
  size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t count = transfer(descriptor, bytes.data() + done, bytes.size() - done,
                                   static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) done += static_cast<size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace sparch
