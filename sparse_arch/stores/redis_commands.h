#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace sparch {

using RedisWords = std::initializer_list<std::string_view>;

inline constexpr size_t kRedisSlots = 16384;

// Returns the cluster slot that holds `key`.
uint16_t RedisSlot(std::string_view key);

// Appends a command in the wire format.
void AppendRedisCommand(RedisWords words, std::string& out);

// Commands that are sent together, each to the node that has its slot.
class RedisCommands {
 public:
  // The second word must be the key.
  void Add(RedisWords words) { Add(RedisSlot(words.begin()[1]), /*optional=*/false, words); }
  // Adds a command without a key. If the node rejects it, that is its reply and not a failure.
  void AddOptional(uint16_t slot, RedisWords words) { Add(slot, /*optional=*/true, words); }

  size_t size() const { return entries_.size(); }
  uint16_t slot(size_t index) const { return entries_[index].slot; }
  bool is_optional(size_t index) const { return entries_[index].optional; }
  // Returns a command in the wire format.
  std::string_view text(size_t index) const {
    const size_t start = index > 0 ? entries_[index - 1].end : 0;
    return std::string_view(text_).substr(start, entries_[index].end - start);
  }

 private:
  struct Entry {
    size_t end;
    uint16_t slot;
    bool optional;
  };

  void Add(uint16_t slot, bool optional, RedisWords words) {
    AppendRedisCommand(words, text_);
    entries_.push_back({text_.size(), slot, optional});
  }

  std::string text_;
  std::vector<Entry> entries_;
};

}  // namespace sparch
