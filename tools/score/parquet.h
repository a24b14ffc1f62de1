// Reads and writes Parquet. In a build without Apache Arrow, these return an error that says so.
#pragma once

#include <memory>
#include <string>

#include "tools/score/format.h"

namespace sparch::score {

// `options` and `layout` must outlive what these return.
absl::StatusOr<std::unique_ptr<Source>> OpenParquet(const std::string& path,
                                                    const ReadOptions& options);
absl::StatusOr<std::unique_ptr<Format>> MakeParquetFormat(const Layout& layout);

// Returns text such as "Arrow 25.0.1", or "no Arrow".
std::string ArrowLibrary();

}  // namespace sparch::score
