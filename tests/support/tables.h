#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <vector>

#include "kernels/pool_task.h"
#include "sparse_arch/updates/update.h"
#include "tests/support/random.h"

namespace sparch::test {

inline constexpr std::array kFormats = {RowFormat::kFp32, RowFormat::kFp16, RowFormat::kBf16,
                                        RowFormat::kFp8,  RowFormat::kInt8, RowFormat::kInt4,
                                        RowFormat::kInt2};
inline constexpr std::array kOutputTypes = {DataType::kFp32, DataType::kFp16, DataType::kBf16};

struct TestTable {
  TableView view() const { return {bytes.data(), stride, dim, format, false, rows}; }

  RowFormat format;
  uint32_t dim;
  size_t rows;
  size_t stride;
  // The rows, then kTableSlack. Padding and slack are all ones, which is NaN in the float formats.
  std::vector<std::byte> bytes;
  // If these are not empty, the table has an id map.
  std::vector<int64_t> map_ids;
  std::vector<int64_t> map_rows;
};

// `padding` is in units of four bytes a row.
TestTable RandomTable(RowFormat format, uint32_t dim, size_t rows, Random& random,
                      size_t padding = 0);

// Row i holds value(i) in every column. The format must hold it exactly, and cannot be FP8.
TestTable ConstantRows(RowFormat format, uint32_t dim, size_t rows,
                       const std::function<float(size_t)>& value);

// Returns an update that copies `rows` from the table `from`.
TableUpdate RowsOf(size_t table, const TestTable& from, const std::vector<int64_t>& rows);

// Three FP32 rows of dim 4, which hold `value` everywhere.
TestTable FilledTable(int value);

// Ten FP32 rows of dim 4, where row i holds i + 1.
TestTable CountingTable();

}  // namespace sparch::test
