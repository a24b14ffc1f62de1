// The one place that decides how the bytes of a text file are read.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace sparch {

// Returns iconv's name for the kind of UTF-16 that `start` begins in, or null if it is not UTF-16.
const char* Utf16Encoding(std::string_view start);

// Returns UTF-8 `text` without the byte-order marks at its start.
std::string_view SkipByteOrderMark(std::string_view text);

// Returns an error that shows the first bytes if `start` is binary data.
absl::Status CheckNotBinary(std::string_view start);

}  // namespace sparch
