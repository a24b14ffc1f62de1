// Opens text files as sources of rows. `options` must outlive the sources.
#pragma once

#include <memory>

#include "tools/score/line_reader.h"
#include "tools/score/rows.h"

namespace sparch::score {

// Reads CSV, TSV and the like, and detects the header and the delimiter.
absl::StatusOr<std::unique_ptr<Source>> OpenDelimited(std::unique_ptr<LineReader> lines,
                                                      const ReadOptions& options);

std::unique_ptr<Source> OpenJsonLines(std::unique_ptr<LineReader> lines,
                                      const ReadOptions& options);

}  // namespace sparch::score
