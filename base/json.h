// Writes single JSON values.
#pragma once

#include <string>
#include <string_view>

namespace sparch {

// Returns `text` as a JSON string. Bytes that are not UTF-8 become U+FFFD.
std::string JsonString(std::string_view text, bool ascii_only = false);

// Appends `value` so that it reads back exactly. JSON has no numbers for NaN and the infinities, so
// they become the strings "NaN", "Infinity" and "-Infinity".
void AppendJsonFloat(float value, std::string& out);

}  // namespace sparch
