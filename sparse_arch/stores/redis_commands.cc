#include "sparse_arch/stores/redis_commands.h"

#include "base/text.h"

namespace sparch {

// The slot comes from the CRC-16/XMODEM of the key, or of its {hash tag}.
uint16_t RedisSlot(std::string_view key) {
  const size_t open = key.find('{');
  const size_t close = key.find('}', open);
  if (close != std::string_view::npos && close > open + 1)
    key = key.substr(open + 1, close - open - 1);
  unsigned crc = 0;
  for (const char c : key) {
    crc ^= static_cast<unsigned>(static_cast<unsigned char>(c)) << 8;
    for (int bit = 0; bit < 8; ++bit) crc = (crc << 1) ^ ((crc & 0x8000) != 0 ? 0x1021 : 0);
  }
  return crc % kRedisSlots;
}

void AppendRedisCommand(RedisWords words, std::string& out) {
  absl::StrAppend(&out, "*", words.size(), "\r\n");
  for (const std::string_view word : words)
    absl::StrAppend(&out, "$", word.size(), "\r\n", ToAbsl(word), "\r\n");
}

}  // namespace sparch
