#include "sparch/memory.h"

#include <sys/mman.h>

#include "base/text.h"
#include "sparse_arch/memory/poison.h"

namespace sparch {

absl::StatusOr<Memory> AllocatePages(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  // The extra pages allow alignment, and AddressSanitizer guards them. They are never touched.
  const size_t alignment = bytes >= kHugePage ? kHugePage : 4096;
  const size_t mapped = bytes + alignment;
  void* base = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) {
    return absl::ResourceExhaustedError(Cat("cannot allocate ", FormatBytes(bytes), " of memory"));
  }
  void* start = base;
  size_t room = mapped;
  std::align(alignment, bytes, start, room);
  // A failure is ignored, because without huge pages the memory is only slower.
  madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);

  auto* data = static_cast<std::byte*>(start);
  Poison(data + bytes, room - bytes);
  return Memory(data, [=](std::byte* freed) {
    Unpoison(freed, room);
    munmap(base, mapped);
  });
}

}  // namespace sparch
