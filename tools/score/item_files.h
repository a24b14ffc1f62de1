// Reads the items of a catalog from the files that `sparch score` reads.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tools/common/item_source.h"
#include "tools/score/options.h"

namespace sparch::score {

absl::StatusOr<std::unique_ptr<tools::ItemSource>> OpenItemFiles(
    const InputOptions& input, const std::vector<std::string>& paths,
    const tools::WantedItems& wanted);

// Parses keys that have commas between them, and appends them to `keys`.
absl::Status ReadKeyList(const InputOptions& input, const std::string& list,
                         std::vector<int64_t>& keys);

}  // namespace sparch::score
