// Building messages, and putting text that users wrote into them safely.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace sparch {

// Distributions build abseil with a string_view of its own.
inline absl::string_view ToAbsl(std::string_view text) { return {text.data(), text.size()}; }

// absl::StrCat that also takes std::string_view.
template <typename... Parts>
std::string Cat(const Parts&... parts) {
  const auto adapt = []<typename T>(const T& part) -> decltype(auto) {
    if constexpr (std::is_same_v<T, std::string_view>) {
      return ToAbsl(part);
    } else {
      return part;
    }
  };
  return absl::StrCat(adapt(parts)...);
}

bool IsUtf8(std::string_view text);

// True if `text` is UTF-8 without control characters.
bool IsPrintable(std::string_view text);

// `text` with control characters and bytes that are not UTF-8 written as \xNN.
std::string Escape(std::string_view text);

// `text` escaped, cut if long, and in double quotes: one harmless field of one line.
std::string Quote(std::string_view text);

// "512 B", "1.5 MiB".
std::string FormatBytes(uint64_t bytes);

// "1.5 MiB, over the limit of 1.0 MiB". In bytes, where the two would read the same.
std::string OverLimit(uint64_t bytes, uint64_t limit);

}  // namespace sparch
