#pragma once

#include <cstddef>
#include <string>

#include "base/text.h"

namespace sparch::tools {

// The size of a catalog, as every subcommand shows it.
struct CatalogFigures {
  std::string Text() const {
    return Cat(items, " items; records ", FormatBytes(record_bytes), ", index ",
               FormatBytes(index_bytes), ", ",
               cache_capacity == 0 ? "no item cache"
                                   : Cat("item cache ", FormatBytes(cache_bytes), " with room for ",
                                         cache_capacity, " items"));
  }

  size_t items = 0;
  size_t record_bytes = 0;
  size_t index_bytes = 0;
  size_t cache_bytes = 0;
  size_t cache_capacity = 0;
};

}  // namespace sparch::tools
