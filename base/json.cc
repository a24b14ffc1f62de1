#include "base/json.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "base/text.h"

namespace sparch {

std::string JsonString(std::string_view text, bool ascii_only) {
  // Most text needs no escaping, and setting up the serializer costs more than scoring a short row.
  const auto plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, plain)) return Cat("\"", text, "\"");
  return nlohmann::json(text).dump(-1, ' ', ascii_only, nlohmann::json::error_handler_t::replace);
}

void AppendJsonFloat(float value, std::string& out) {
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
