#include "tests/support/tables.h"

#include <algorithm>
#include <cstring>

#include "kernels/half.h"

namespace sparch::test {
namespace {

TestTable Blank(RowFormat format, uint32_t dim, size_t rows, size_t padding) {
  const size_t stride = RowBytes(format, dim) + 4 * padding;
  return {format, dim, rows, stride, std::vector(rows * stride + kTableSlack, std::byte{0xFF})};
}

void Put(RowFormat format, float value, std::byte* row, size_t column) {
  if (format == RowFormat::kFp32) {
    std::memcpy(row + 4 * column, &value, 4);
    return;
  }
  const uint16_t half = format == RowFormat::kBf16 ? FloatToBf16(value) : FloatToFp16(value);
  std::memcpy(row + 2 * column, &half, 2);
}

}  // namespace

TestTable RandomTable(RowFormat format, uint32_t dim, size_t rows, Random& random, size_t padding) {
  TestTable table = Blank(format, dim, rows, padding);
  for (size_t r = 0; r < rows; ++r) {
    std::byte* row = &table.bytes[r * table.stride];
    if (ElementBits(format) > 8) {
      for (size_t column = 0; column < dim; ++column) Put(format, random.Float(-2, 2), row, column);
      continue;
    }
    std::generate_n(row, RowBytes(format, dim),
                    [&] { return static_cast<std::byte>(random.Bits()); });
    if (HasScale(format)) {
      Put(RowFormat::kFp16, random.Float(0.1F, 4) / static_cast<float>(1 << ElementBits(format)),
          row, 0);
      Put(RowFormat::kFp16, random.Float(-2, 0.5F), row, 1);
    }
  }
  return table;
}

TestTable ConstantRows(RowFormat format, uint32_t dim, size_t rows,
                       const std::function<float(size_t)>& value) {
  TestTable table = Blank(format, dim, rows, 0);
  for (size_t r = 0; r < rows; ++r) {
    std::byte* row = &table.bytes[r * table.stride];
    if (HasScale(format)) {
      // Every code is the largest.
      Put(RowFormat::kFp16, 1, row, 0);
      Put(RowFormat::kFp16, value(r) - static_cast<float>((1 << ElementBits(format)) - 1), row, 1);
    } else {
      for (size_t column = 0; column < dim; ++column) Put(format, value(r), row, column);
    }
  }
  return table;
}

TableUpdate RowsOf(size_t table, const TestTable& from, const std::vector<int64_t>& rows) {
  TableUpdate change{table, rows};
  for (const int64_t row : rows) {
    std::copy_n(&from.bytes[row * from.stride], RowBytes(from.format, from.dim),
                std::back_inserter(change.weights));
  }
  return change;
}

TestTable FilledTable(int value) {
  return ConstantRows(RowFormat::kFp32, 4, 3, [=](size_t) { return static_cast<float>(value); });
}

TestTable CountingTable() {
  return ConstantRows(RowFormat::kFp32, 4, 10,
                      [](size_t row) { return static_cast<float>(row + 1); });
}

}  // namespace sparch::test
