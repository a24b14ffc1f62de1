// The least that memory allows for a request: it reads one word from each cache line of the same
// rows, whose addresses it is given, and writes as many bytes in order. It computes nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "sparse_arch/executors/executor.h"

namespace sparch {

class FloorProbe {
 public:
  // The ways to run it. The floor is the fastest.
  static constexpr int kVariants = 8;

  // The rows are at most 64 KiB wide, and must outlive the probe.
  explicit FloorProbe(const Work& work);

  size_t output_bytes() const { return output_bytes_; }

  // `out` has room for output_bytes(), and is aligned to a cache line.
  uint64_t Run(int variant, std::byte* out) const;

 private:
  // An address with the row's size in its top 16 bits, so that a row costs what an id does.
  std::vector<uint64_t> rows_;
  size_t output_bytes_;
};

}  // namespace sparch
