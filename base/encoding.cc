#include "base/encoding.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"

namespace sparch {

const char* Utf16Encoding(std::string_view start) {
  if (start.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF")) return "UTF-16BE";
  // Without a byte-order mark, the zero half of the first ASCII character shows the byte order.
  if (start.size() < 2 || (start[0] == 0) == (start[1] == 0)) return nullptr;
  return start[1] == 0 ? "UTF-16LE" : "UTF-16BE";
}

std::string_view SkipByteOrderMark(std::string_view text) {
  while (text.starts_with("\uFEFF")) text.remove_prefix(3);
  return text;
}

absl::Status CheckNotBinary(std::string_view start) {
  // Like Git, this looks for an early zero byte. A file that begins as plain text may have one.
  const auto is_text = [](char c) { return absl::ascii_isprint(c) || absl::ascii_isspace(c); };
  if (start.substr(0, 8000).find('\0') == std::string_view::npos ||
      std::ranges::all_of(SkipByteOrderMark(start).substr(0, 16), is_text)) {
    return absl::OkStatus();
  }
  return Invalid("it is not UTF-8 text, but binary data that starts with ",
                 Quote(start.substr(0, 8)),
                 "; unpack a compressed file, save a workbook as CSV, or save other text as UTF-8");
}

}  // namespace sparch
