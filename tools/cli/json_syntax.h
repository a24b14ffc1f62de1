#pragma once

#include <optional>
#include <string>

namespace sparch::cli {

// The line, column and nature of the first syntax error in `text`, if it has one. simdjson says
// only that there is an error.
std::optional<std::string> ExplainJsonSyntax(const std::string& text);

}  // namespace sparch::cli
