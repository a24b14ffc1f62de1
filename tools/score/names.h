// Column names as people write them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/score/rows.h"

namespace sparch::score {

// Without the spaces around it, those that spreadsheets leave included.
std::string_view Trim(std::string_view text);

// The same for names that differ only in case and padding.
std::string Fold(std::string_view name);

// Where each wanted column is among `names`. An exact name wins over a folded one. It fails if a
// required one is missing, or if two could be meant.
absl::StatusOr<std::vector<std::optional<size_t>>> MatchColumns(std::span<const std::string> names,
                                                                std::span<const Wanted> wanted);

// A list with commas, in which "I1..I3" is I1, I2 and I3.
absl::StatusOr<std::vector<std::string>> ExpandNames(const std::string& list);

}  // namespace sparch::score
