// Parses cells as ids or floats. A cell that could be read in two ways is an error.
#pragma once

#include <string>
#include <vector>

#include "tools/score/rows.h"

namespace sparch::score {

struct CellSyntax {
  // This separates the items of a list. A list in brackets, as JSON and Python write it, needs
  // none.
  std::string list_separator;
  bool hex_ids = false;
  bool decimal_comma = false;
};

// These append the cell's items, if it has any. After an error, some may have been appended.
absl::Status ReadIds(const Column& column, size_t row, const CellSyntax& syntax,
                     std::vector<int64_t>& ids);
// A null in a list becomes NaN.
absl::Status ReadFloats(const Column& column, size_t row, const CellSyntax& syntax,
                        std::vector<float>& floats);

}  // namespace sparch::score
