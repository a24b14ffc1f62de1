// Parquet, in a build that has Apache Arrow. In any other, these say what to install.
#pragma once

#include <memory>
#include <string>

#include "tools/score/format.h"

namespace sparch::score {

// `options` and `layout` outlive what these return.
absl::StatusOr<std::unique_ptr<Source>> OpenParquet(const std::string& path,
                                                    const ReadOptions& options);
absl::StatusOr<std::unique_ptr<Format>> MakeParquetFormat(const Layout& layout);

// "Arrow 25.0.1", or "no Arrow".
std::string ArrowLibrary();

}  // namespace sparch::score
