#include "base/text.h"

#include <simdjson.h>

#include <array>
#include <cstdio>

#include "absl/strings/ascii.h"

namespace sparch {
namespace {

constexpr size_t kMaxQuotedBytes = 300;

// Returns the length of the printable character at the start of `text`, or 0 if there is none.
size_t PrintableLength(std::string_view text) {
  if (absl::ascii_isascii(text[0])) return absl::ascii_isprint(text[0]) ? 1 : 0;
  // The shortest valid prefix is one character. Those below U+00A0 are control characters.
  for (size_t length = 2; length <= 4; ++length) {
    if (IsUtf8(text.substr(0, length))) return text < "\u00A0" ? 0 : length;
  }
  return 0;
}

// Appends until `out` reaches `limit` bytes, and returns what is left of `text`.
std::string_view AppendEscaped(std::string_view text, std::string_view backslashed, size_t limit,
                               std::string& out) {
  while (!text.empty() && out.size() < limit) {
    const size_t length = PrintableLength(text);
    if (length == 0) {
      out += Cat("\\x", absl::Hex(static_cast<unsigned char>(text[0]), absl::kZeroPad2));
      text.remove_prefix(1);
      continue;
    }
    if (backslashed.find(text[0]) != std::string_view::npos) out += '\\';
    out += text.substr(0, length);
    text.remove_prefix(length);
  }
  return text;
}

}  // namespace

bool IsUtf8(std::string_view text) { return simdjson::validate_utf8(text.data(), text.size()); }

bool IsPrintable(std::string_view text) {
  while (!text.empty()) {
    const size_t length = PrintableLength(text);
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

std::string Escape(std::string_view text) {
  std::string out;
  AppendEscaped(text, "", std::string::npos, out);
  return out;
}

std::string Quote(std::string_view text) {
  std::string out = "\"";
  const bool cut = !AppendEscaped(text, "\"\\", kMaxQuotedBytes, out).empty();
  return out + (cut ? "\"..." : "\"");
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return Cat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", value, kUnits[unit]);
  return text.data();
}

std::string OverLimit(uint64_t bytes, uint64_t limit) {
  const bool alike = FormatBytes(bytes) == FormatBytes(limit);
  const auto show = [&](uint64_t value) { return alike ? Cat(value, " B") : FormatBytes(value); };
  return Cat(show(bytes), ", over the limit of ", show(limit));
}

}  // namespace sparch
