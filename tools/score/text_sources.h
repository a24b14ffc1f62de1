// Sources of text. `options` outlives them.
#pragma once

#include <memory>

#include "tools/score/line_reader.h"
#include "tools/score/rows.h"

namespace sparch::score {

// CSV, TSV and their like. It finds the header and the delimiter.
absl::StatusOr<std::unique_ptr<Source>> OpenDelimited(std::unique_ptr<LineReader> lines,
                                                      const ReadOptions& options);

std::unique_ptr<Source> OpenJsonLines(std::unique_ptr<LineReader> lines,
                                      const ReadOptions& options);

}  // namespace sparch::score
