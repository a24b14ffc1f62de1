#pragma once

#include <span>
#include <vector>

#include "sparch/request.h"
#include "sparse_arch/memory/arena.h"
#include "tools/score/cells.h"
#include "tools/score/layout.h"

namespace sparch::score {

// Parses rows into features, and makes requests of them. It reuses its memory. Not thread-safe.
class Features {
 public:
  struct Values {
    std::vector<size_t> starts;  // Each row starts at the same offset in both vectors.
    std::vector<int64_t> ids;
    std::vector<float> floats;  // These are weights or dense values.
    bool has_weights = false;
    std::vector<bool>
        absent;  // For the key and the catalog's features, it marks rows that lack them.
  };

  Features(const Layout& layout, const CellSyntax& syntax)
      : layout_(layout), syntax_(syntax), values_(layout.features.size()) {}

  // A cell that cannot be read becomes an error of its row.
  void Parse(Rows& rows);
  const Values& values(size_t feature) const { return values_[feature]; }

  // Returns a request for `rows`, which must have no errors. Consecutive rows with equal
  // request-only features share a ranking request. The next call invalidates the result.
  Request MakeRequest(std::span<const uint32_t> rows);

 private:
  void ParseCells(const Layout::Feature& feature, Rows& rows, Values& values) const;
  // These two copy whole numeric columns. They return false if the cells need to be parsed.
  static bool CopyBags(const Layout::Feature& feature, const Rows& rows, Values& values);
  static bool CopyDense(const Layout::Feature& feature, const Rows& rows, Values& values);
  // These two set `column` to the one that an error is about.
  absl::Status ParseBag(const Layout::Feature& feature, const Rows& rows, size_t row,
                        Values& values, size_t& column) const;
  absl::Status ParseDense(const Layout::Feature& feature, const Rows& rows, size_t row,
                          Values& values, size_t& column) const;
  // Returns false if `rows` need not send the feature. It notes those that omit it, if only some
  // do.
  bool MustSend(size_t feature, std::span<const uint32_t> rows);
  bool SameRequest(uint32_t a, uint32_t b) const;

  template <typename T>
  std::span<const std::byte> Gather(const std::vector<T>& items, const Values& values,
                                    std::span<const uint32_t> rows);

  const Layout& layout_;
  const CellSyntax& syntax_;
  std::vector<Values> values_;

  Arena arena_;
  std::vector<uint32_t> first_rows_;  // Each ranking request starts at one of these.
  std::vector<int32_t> counts_;
  std::array<std::vector<KeyedJagged>, 2> sides_;
  std::vector<DenseTensor> dense_;
  std::vector<Omitted> omitted_;
};

}  // namespace sparch::score
