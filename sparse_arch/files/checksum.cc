#include "sparse_arch/files/checksum.h"

#include <xxhash.h>
#ifdef SPARCH_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include <bit>

#include "absl/strings/escaping.h"

namespace sparch {
namespace {

std::array<char, 16> Digest(std::span<const std::byte> bytes) {
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits(bytes.data(), bytes.size()));
  return std::bit_cast<std::array<char, 16>>(digest);
}

}  // namespace

std::string HashOf(std::span<const std::byte> bytes) {
  const std::array<char, 16> digest = Digest(bytes);
  return absl::BytesToHexString({digest.data(), digest.size()});
}

void Checksum::Add(size_t block, std::span<const std::byte> bytes) {
  digests_[block] = Digest(bytes);
}

}  // namespace sparch
