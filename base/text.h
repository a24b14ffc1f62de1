// Builds messages, and puts users' text into them safely.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace sparch {

// Distributions build abseil with a string_view of its own.
inline absl::string_view ToAbsl(std::string_view text) { return {text.data(), text.size()}; }

// Works like absl::StrCat, but also takes std::string_view.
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

// Returns true if `text` is UTF-8 without control characters.
bool IsPrintable(std::string_view text);

// Returns `text` with control characters and bytes that are not UTF-8 written as \xNN.
std::string Escape(std::string_view text);

// Returns `text` escaped, shortened if it is long, and in double quotes.
std::string Quote(std::string_view text);

// Returns text such as "512 B" or "1.5 MiB".
std::string FormatBytes(uint64_t bytes);

// Returns "1.5 MiB, over the limit of 1.0 MiB", or exact bytes if the two would look the same.
std::string OverLimit(uint64_t bytes, uint64_t limit);

}  // namespace sparch
