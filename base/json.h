#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace sparch {

// `text`, which is UTF-8, as a JSON string.
inline std::string JsonString(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) {
    if (static_cast<unsigned char>(c) < 0x20) {
      absl::StrAppend(&out, "\\u", absl::Hex(c, absl::kZeroPad4));
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

// So that it round-trips. Those that JSON lacks are the strings "NaN", "Infinity" and "-Infinity".
inline void AppendJsonFloat(float value, std::string& out) {
  if (!std::isfinite(value)) {
    out += std::isnan(value) ? R"("NaN")" : absl::StrCat(value < 0 ? "\"-" : "\"", "Infinity\"");
    return;
  }
  std::array<char, 32> text{};
  char* end = std::to_chars(text.begin(), text.end(), value).ptr;
  // JSON readers go through a double, which can round the shortest form to the wrong float.
  double read = 0;
  std::from_chars(text.begin(), end, read);
  if (static_cast<float>(read) != value) {
    end = std::to_chars(text.begin(), text.end(), double{value}).ptr;
  }
  const std::string_view digits(text.begin(), end);
  out += digits;
  if (digits.find_first_of(".e") == std::string_view::npos) out += ".0";
}

}  // namespace sparch
