// The rule for unknown ids in an id map that TorchRec splits into buckets of rows.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace sparch {

// Returns the two halves, joined by exclusive or, of MurmurHash3's x64 form on `key` and eight zero
// bytes, with the seed 0. FBGEMM hashes ids in this way.
constexpr uint64_t MurmurHash(uint64_t key) {
  const auto avalanche = [](uint64_t bits) {
    bits = (bits ^ bits >> 33) * 0xFF51AFD7ED558CCD;
    bits = (bits ^ bits >> 33) * 0xC4CEB9FE1A85EC53;
    return bits ^ bits >> 33;
  };
  constexpr uint64_t kBytes = 16;
  const uint64_t block = std::rotl(key * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F;
  uint64_t low = std::rotl(block, 27) * 5 + 0x52DCE729;
  const uint64_t high = (low * 5 + 0x38495AB5) ^ kBytes;
  low = (low ^ kBytes) + high;
  const uint64_t second = avalanche(high + low);
  const uint64_t first = avalanche(low) + second;
  return first ^ (second + first);
}

// model_config.proto describes the fields.
struct Buckets {
  constexpr int64_t RowOf(int64_t id) const {
    const auto count = static_cast<int64_t>(bounds.size()) - 1;
    const auto bits = static_cast<uint64_t>(id);
    int64_t bucket = (id % count + count) % count;
    int64_t local_id = id / count - (id % count < 0 ? 1 : 0);
    if (ids_per_bucket > 0) {
      const uint64_t block = bits / ids_per_bucket;
      bucket = static_cast<int64_t>(block < bounds.size() - 1 ? block : bits % (bounds.size() - 1));
      local_id = static_cast<int64_t>(bits % ids_per_bucket);
    }
    const int64_t rows = fallback_rows > 0 ? fallback_rows : bounds[bucket + 1] - bounds[bucket];
    const uint64_t hash = MurmurHash(hash_local_ids ? local_id : id);
    return bounds[bucket + 1] - rows + static_cast<int64_t>(hash % rows);
  }

  std::vector<int64_t> bounds;
  uint64_t ids_per_bucket = 0;
  bool hash_local_ids = false;
  int64_t fallback_rows = 0;
};

}  // namespace sparch
