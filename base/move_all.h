#pragma once

#include <sys/types.h>

#include <cerrno>
#include <cstdint>
#include <span>

namespace sparch {

// Calls `move`, which is pread or pwrite or like them, until all of `bytes` has gone or the file
// ends. Returns how many have; or -1, with errno set.
template <typename Move, typename Byte>
ssize_t MoveAll(const Move& move, int descriptor, uint64_t offset, std::span<Byte> bytes) {
  size_t done = 0;
  while (done < bytes.size()) {
    const ssize_t count = move(descriptor, bytes.data() + done, bytes.size() - done,
                               static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return -1;
    if (count > 0) done += static_cast<size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace sparch
