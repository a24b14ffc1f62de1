#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "sparse_arch/context.h"

namespace sparch {

// A table that kernels cannot address. A batch gathers the rows that it needs from it.
// Thread-safe.
class RowStore {
 public:
  virtual ~RowStore() = default;

  // Writes row keys[i], without padding, at out[i * row bytes], then calls `done`. The keys are
  // in range, ascending and distinct, and there is at least one. The arguments stay valid until
  // `done`. It must not block the caller while it waits.
  virtual void Fetch(std::span<const int64_t> keys, std::span<std::byte> out,
                     const Context& context, Done done) = 0;
};

}  // namespace sparch
