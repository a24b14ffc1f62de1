#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "sparse_arch/memory/lease.h"
#include "sparse_arch/memory/pages.h"

namespace sparch {

// An OutputAllocator that keeps released buffers for reuse, so a warm request neither allocates
// nor faults pages in. Leased and idle buffers together stay within the cap. Leases may outlive
// the pool.
class BufferPool final : public OutputAllocator {
 public:
  static constexpr size_t kUsualIdleBytes = size_t{256} << 20;

  // Gives new memory: plain, pinned or shared.
  using Source = std::function<absl::StatusOr<Memory>(size_t bytes)>;

  // Idle buffers are freed once they pass `max_idle_bytes`, so that a burst does not stay resident.
  explicit BufferPool(size_t max_bytes, Source source = AllocatePages,
                      size_t max_idle_bytes = kUsualIdleBytes);

  absl::StatusOr<Lease> Allocate(size_t bytes) override;

  size_t leased_bytes() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace sparch
