#include "base/text.h"

#include <array>
#include <cstdio>

namespace sparch {
namespace {

constexpr size_t kMaxQuotedBytes = 300;

// The length of the printable character that starts `text`, or 0.
size_t PrintableLength(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7F ? 1 : 0;
  if (lead < 0xC2 || lead > 0xF4) return 0;
  const size_t length = 2 + static_cast<size_t>(lead >= 0xE0) + static_cast<size_t>(lead >= 0xF0);
  if (text.size() < length) return 0;
  uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  // The smallest for two bytes also rules out the C1 controls.
  constexpr std::array<uint32_t, 3> kSmallest = {0xA0, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code <= 0xDFFF;
  return code >= kSmallest[length - 2] && code <= 0x10FFFF && !surrogate ? length : 0;
}

// Appends until `out` reaches `limit` bytes, and returns what is left of `text`.
std::string_view AppendEscaped(std::string_view text, std::string_view also, size_t limit,
                               std::string& out) {
  while (!text.empty() && out.size() < limit) {
    const size_t length = PrintableLength(text);
    if (length == 0) {
      out += Cat("\\x", absl::Hex(static_cast<unsigned char>(text[0]), absl::kZeroPad2));
      text.remove_prefix(1);
      continue;
    }
    if (also.find(text[0]) != std::string_view::npos) out += '\\';
    out += text.substr(0, length);
    text.remove_prefix(length);
  }
  return text;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    size_t length = (text[0] & 0x80) == 0 ? 1 : PrintableLength(text);
    if (text[0] == '\xC2' && text.size() > 1 && (text[1] & 0xC0) == 0x80) length = 2;
    if (length == 0) return false;
    text.remove_prefix(length);
  }
  return true;
}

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
