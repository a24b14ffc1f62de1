#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "base/text.h"

namespace sparch {

// Numbers names in the order of their first appearance. Find allocates nothing.
class NameIndex {
 public:
  struct Added {
    uint32_t index;
    bool is_new;
  };

  Added Add(std::string_view name) {
    const auto [entry, is_new] = map_.try_emplace(ToAbsl(name), static_cast<uint32_t>(map_.size()));
    return {entry->second, is_new};
  }

  std::optional<uint32_t> Find(std::string_view name) const {
    const auto entry = map_.find(ToAbsl(name));
    return entry == map_.end() ? std::nullopt : std::optional(entry->second);
  }

 private:
  absl::flat_hash_map<std::string, uint32_t> map_;
};

}  // namespace sparch
