#pragma once

#include <span>
#include <vector>

#include "sparch/request.h"
#include "sparse_arch/memory/arena.h"
#include "tools/score/cells.h"
#include "tools/score/layout.h"

namespace sparch::score {

// The features of some rows, parsed. It keeps its memory for the next rows. Not thread-safe.
class Features {
 public:
  Features(const Layout& layout, const CellSyntax& syntax)
      : layout_(layout), syntax_(syntax), values_(layout.features.size()) {}

  // A cell that cannot be read becomes a fault of its row.
  void Parse(Rows& rows);

  // For these rows, which have no faults. Neighbours with equal request-only features are one
  // ranking request. It lasts until the next call.
  Request MakeRequest(std::span<const uint32_t> rows);

 private:
  struct Values {
    std::vector<size_t> starts;  // by row, in both lists
    std::vector<int64_t> ids;
    std::vector<float> floats;  // the weights, or the dense values
    bool has_weights = false;
  };

  // Whole columns at once, if they are typed and need nothing more; otherwise these return false.
  static bool CopyBags(const Layout::Feature& feature, const Rows& rows, Values& values);
  static bool CopyDense(const Layout::Feature& feature, const Rows& rows, Values& values);
  // These two set `column` to the one that an error is about.
  absl::Status ParseBag(const Layout::Feature& feature, const Rows& rows, size_t row,
                        Values& values, size_t& column) const;
  absl::Status ParseDense(const Layout::Feature& feature, const Rows& rows, size_t row,
                          Values& values, size_t& column) const;
  bool SameRequest(uint32_t a, uint32_t b) const;

  template <typename T>
  std::span<const std::byte> Gather(const std::vector<T>& items, const Values& values,
                                    std::span<const uint32_t> rows);

  const Layout& layout_;
  const CellSyntax& syntax_;
  std::vector<Values> values_;  // by feature

  Arena arena_;
  std::vector<uint32_t> firsts_;  // each request's first row
  std::vector<int32_t> counts_;
  std::array<std::vector<KeyedJagged>, 2> sides_;
  std::vector<DenseTensor> dense_;
};

}  // namespace sparch::score
