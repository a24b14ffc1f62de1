// A tensor's checksum is the XXH3-128 of the XXH3-128s of its blocks, so that blocks can be read in
// parallel. Digests are in xxHash's canonical byte order.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

namespace sparch {

// Returns the rows in a block, which is as many as fit in 1 MiB, and at least one.
constexpr size_t BlockRows(size_t row_bytes) {
  return std::max<size_t>((size_t{1} << 20) / std::max<size_t>(row_bytes, 1), 1);
}

// Returns the XXH3-128 of `bytes` as 32 hexadecimal digits.
std::string HashOf(std::span<const std::byte> bytes);

class Checksum {
 public:
  Checksum(size_t rows, size_t row_bytes)
      : digests_((rows + BlockRows(row_bytes) - 1) / BlockRows(row_bytes)) {}

  size_t blocks() const { return digests_.size(); }
  // Different blocks may be added from different threads.
  void Add(size_t block, std::span<const std::byte> bytes);
  // Call this after every block has been added.
  std::string Finish() const { return HashOf(std::as_bytes(std::span(digests_))); }

 private:
  std::vector<std::array<char, 16>> digests_;
};

}  // namespace sparch
