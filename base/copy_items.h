#pragma once

#include <algorithm>
#include <iterator>

namespace sparch {

// Copies a contiguous range, and returns the end of the copy. From a constant range, GCC 12's
// std::ranges::copy moves one item at a time, which for bytes is five times slower.
template <typename Range, typename Out>
Out CopyItems(const Range& from, Out to) {
  return std::copy_n(std::data(from), std::size(from), to);
}

}  // namespace sparch
