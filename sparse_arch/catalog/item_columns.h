#pragma once

#include <cstdint>
#include <vector>

namespace sparch {

// Some items of a catalog, column by column. The sizes of all vectors agree.
struct ItemColumns {
  struct Column {
    std::vector<int32_t> lengths;  // one for each item; empty in a dense column
    std::vector<int64_t> ids;
    std::vector<float> floats;  // the weights, or the rows of a dense column
  };

  std::vector<int64_t> keys;
  std::vector<Column> columns;  // in the order of the catalog's; there may be none without keys
};

}  // namespace sparch
