// Warnings from library code that has no error to return them in. Thread-safe.
#pragma once

#include <string_view>

namespace sparch {

// Writes a line to standard error, unless a handler is set.
void Warn(std::string_view message);

// A program that has a log of its own sends warnings there with this.
void SetWarningHandler(void (*handler)(std::string_view message));

}  // namespace sparch
