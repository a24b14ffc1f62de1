#include <arrow/array.h>
#include <arrow/compute/cast.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>
#include <parquet/file_reader.h>
#include <parquet/metadata.h>

#include <cmath>
#include <numeric>

#include "base/json.h"
#include "tools/score/arrow_errors.h"
#include "tools/score/names.h"
#include "tools/score/parquet.h"

namespace sparch::score {
namespace {

using ArrayPtr = std::shared_ptr<arrow::Array>;

constexpr int64_t kBatchRows = 2048;

ArrayPtr Cast(const ArrayPtr& array, const std::shared_ptr<arrow::DataType>& type) {
  return array->type()->Equals(type)
             ? array
             : OrThrow(arrow::compute::Cast(*array, type, arrow::compute::CastOptions::Unsafe()));
}

ArrayPtr WithoutDictionary(const ArrayPtr& array) {
  if (array->type_id() != arrow::Type::DICTIONARY) return array;
  return Cast(array, static_cast<const arrow::DictionaryType&>(*array->type()).value_type());
}

bool IsText(arrow::Type::type type) {
  return arrow::is_base_binary_like(type) || arrow::is_binary_view_like(type);
}

// Converts any kind of list array to one kind. Returns null if `array` does not hold lists.
std::shared_ptr<arrow::LargeListArray> AsList(const ArrayPtr& array) {
  if (!arrow::is_list(array->type_id())) return nullptr;
  return std::static_pointer_cast<arrow::LargeListArray>(
      Cast(array, arrow::large_list(array->type()->field(0))));
}

// Returns the items of all of the list array's rows.
ArrayPtr ItemsOf(const arrow::LargeListArray& list) {
  const int64_t first = list.value_offset(0);
  return WithoutDictionary(list.values()->Slice(first, list.value_offset(list.length()) - first));
}

Column AsJsonLists(const arrow::LargeListArray& list, const Column& items) {
  Column column;
  for (int64_t row = 0; row < list.length(); ++row) {
    const int64_t begin = list.value_offset(row) - list.value_offset(0);
    std::string text;
    for (int64_t i = begin; i < begin + list.value_length(row); ++i) {
      const std::string_view item = items.Cell(i);
      if (i > begin) text += ',';
      if (items.is_json[i]) {
        text += item.empty() ? "null" : item;
      } else {
        // Bytes that are not UTF-8 stay, so that the output copies them or reports a bad row.
        text += IsUtf8(item) ? JsonString(item) : Cat("\"", item, "\"");
      }
    }
    column.AddCell(list.IsNull(row) ? "" : Cat("[", text, "]"), /*json=*/true);
  }
  return column;
}

// Writes each value as JSON would, or as a string if JSON has no such type.
Column AsText(const ArrayPtr& given) {
  const ArrayPtr array = WithoutDictionary(given);
  if (const auto list = AsList(array)) return AsJsonLists(*list, AsText(ItemsOf(*list)));
  const arrow::Type::type type = array->type_id();
  Column column;
  const bool plain = !arrow::is_nested(type) && type != arrow::Type::EXTENSION;
  const auto texts =
      plain ? std::static_pointer_cast<arrow::LargeStringArray>(Cast(array, arrow::large_utf8()))
            : nullptr;
  const bool number = arrow::is_numeric(type) || type == arrow::Type::BOOL;
  for (int64_t row = 0; row < array->length(); ++row) {
    if (array->IsNull(row)) {
      column.AddCell("", /*json=*/true);
      continue;
    }
    const std::string text =
        plain ? texts->GetString(row) : OrThrow(array->GetScalar(row))->ToString();
    // JSON has no number for "nan" or "inf".
    column.AddCell(text, number && text.find_first_of("ni") == std::string::npos);
  }
  return column;
}

// Copies `items`, which have type T. `list` groups them into rows; without it, each is a row.
template <typename T>
void AddNumbers(const arrow::LargeListArray* list, const arrow::Array& items, std::vector<T>& out,
                std::vector<size_t>& starts) {
  const T* values = items.data()->GetValues<T>(1);
  if (list == nullptr && items.null_count() == 0) {
    out.assign(values, values + items.length());
    starts.resize(out.size() + 1);
    return std::iota(starts.begin(), starts.end(), 0);
  }
  const arrow::Array& rows = list != nullptr ? *list : items;
  for (int64_t row = 0; row < rows.length(); ++row) {
    const int64_t begin = list != nullptr ? list->value_offset(row) - list->value_offset(0) : row;
    const int64_t length = list != nullptr ? list->value_length(row) : 1;
    for (int64_t i = begin; rows.IsValid(row) && i < begin + length; ++i)
      out.push_back(items.IsNull(i) ? std::numeric_limits<T>::quiet_NaN() : values[i]);
    starts.push_back(out.size());
  }
}

Column AsFeature(const ArrayPtr& given, const std::string& name, Rows& rows) {
  const ArrayPtr array = WithoutDictionary(given);
  const auto list = AsList(array);
  const ArrayPtr items = list ? ItemsOf(*list) : array;
  const arrow::Type::type type = items->type_id();
  if (IsText(type) || type == arrow::Type::NA) return AsText(array);
  if (arrow::is_decimal(type)) {
    Column column = AsText(array);
    column.is_json.assign(column.is_json.size(), true);
    return column;
  }
  if (!arrow::is_numeric(type) && type != arrow::Type::BOOL)
    throw std::runtime_error(Cat("column ", Quote(name), " holds ", given->type()->ToString(),
                                 ", not numbers, text or lists of them"));

  const bool floats = arrow::is_floating(type);
  Column column{.kind = floats ? Column::Kind::kFloats : Column::Kind::kIntegers,
                .is_unsigned = type == arrow::Type::UINT64};
  column.exact_below =
      type == arrow::Type::DOUBLE ? 0x1p53 : (type == arrow::Type::FLOAT ? 0x1p24 : 0x1p11);
  if (floats) {
    AddNumbers(list.get(), *Cast(items, arrow::float64()), column.floats, column.starts);
    return column;
  }
  AddNumbers(list.get(), *Cast(items, arrow::int64()), column.integers, column.starts);
  for (int64_t row = 0; list && items->null_count() > 0 && row < list->length(); ++row) {
    if (list->IsValid(row) && list->value_slice(row)->null_count() > 0)
      rows.errors.try_emplace(row, RowError{name, "its list has a null"});
  }
  return column;
}

void AddLeaves(const parquet::arrow::SchemaField& field, std::vector<int>& leaves) {
  if (field.is_leaf()) leaves.push_back(field.column_index);
  for (const parquet::arrow::SchemaField& child : field.children) AddLeaves(child, leaves);
}

class ParquetSource final : public Source {
 public:
  ParquetSource(const std::string& path, const ReadOptions& options)
      : name_(Escape(path)), options_(options) {
    // These keep it from holding a whole row group.
    parquet::ReaderProperties streaming;
    streaming.enable_buffered_stream();
    streaming.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(kBatchRows);
    parquet::arrow::FileReaderBuilder builder;
    OrThrow(builder.Open(OrThrow(arrow::io::ReadableFile::Open(path)), streaming));
    OrThrow(builder.properties(batches)->Build(&file_));
    metadata_ = file_->parquet_reader()->metadata();

    const auto& fields = file_->manifest().schema_fields;
    std::vector<std::string> names;
    names.reserve(fields.size());
    for (const auto& field : fields) names.push_back(field.field->name());
    const auto positions = MatchColumns(names, options.wanted);
    if (!positions.ok()) throw std::runtime_error(std::string(positions.status().message()));
    std::map<size_t, int> read;  // This maps a position in the file to a position in a batch.
    for (const std::optional<size_t> position : *positions) {
      if (position && read.emplace(*position, read.size()).second)
        AddLeaves(fields[*position], leaves_);
      columns_.push_back(position ? read[*position] : -1);
    }
  }

  absl::StatusOr<Rows> Read(size_t count) override {
    return CatchErrors(name_, [&] {
      Rows rows{.file = name_, .unit = "row"};
      const std::shared_ptr<arrow::RecordBatch> batch =
          Next(static_cast<int64_t>(count), rows.numbers);
      arrow::ArrayVector typed;
      for (size_t c = 0; batch != nullptr && c < columns_.size(); ++c) {
        const WantedColumn& wanted = options_.wanted[c];
        if (columns_[c] < 0 || (wanted.kept && options_.typed)) {
          rows.columns.push_back({.starts = std::vector<size_t>(rows.size() + 1),
                                  .is_json = std::vector<bool>(rows.size()),
                                  .absent = std::vector<bool>(rows.size(), columns_[c] < 0)});
          if (wanted.kept) typed.push_back(WithoutDictionary(batch->column(columns_[c])));
          continue;
        }
        const ArrayPtr array = batch->column(columns_[c]);
        rows.columns.push_back(wanted.kept ? AsText(array) : AsFeature(array, wanted.name, rows));
      }
      if (options_.typed) rows.typed = std::make_shared<arrow::ArrayVector>(std::move(typed));
      return rows;
    });
  }

  absl::StatusOr<uint64_t> Skip(uint64_t count) override {
    return CatchErrors(name_, [&] {
      uint64_t skipped = 0;
      while (batches_ == nullptr && next_group_ < metadata_->num_row_groups() &&
             std::cmp_less_equal(metadata_->RowGroup(next_group_)->num_rows(), count - skipped)) {
        skipped += metadata_->RowGroup(next_group_++)->num_rows();
      }
      rows_read_ += skipped;
      std::vector<uint64_t> numbers;
      if (skipped == 0) Next(static_cast<int64_t>(std::min<uint64_t>(count, kBatchRows)), numbers);
      return skipped + numbers.size();
    });
  }

  double fraction() const override {
    return static_cast<double>(rows_read_) /
           static_cast<double>(std::max<int64_t>(metadata_->num_rows(), 1));
  }

 private:
  // Returns null at the end of the file.
  std::shared_ptr<arrow::RecordBatch> Next(int64_t count, std::vector<uint64_t>& numbers) {
    while (unread_ == nullptr || unread_->num_rows() == 0) {
      if (batches_ == nullptr && next_group_ == metadata_->num_row_groups()) return nullptr;
      if (batches_ == nullptr)
        batches_ = OrThrow(file_->GetRecordBatchReader({next_group_++}, leaves_));
      unread_ = OrThrow(batches_->Next());
      if (unread_ == nullptr) batches_ = nullptr;
    }
    std::shared_ptr<arrow::RecordBatch> batch = unread_->Slice(0, count);
    unread_ = unread_->Slice(batch->num_rows());
    for (int64_t row = 0; row < batch->num_rows(); ++row) numbers.push_back(++rows_read_);
    return batch;
  }

  const std::string name_;
  const ReadOptions& options_;
  std::unique_ptr<parquet::arrow::FileReader> file_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> leaves_;
  std::vector<int> columns_;  // Each wanted column has its position in a batch, or -1.
  int next_group_ = 0;
  std::unique_ptr<arrow::RecordBatchReader> batches_;  // This reads the open row group.
  std::shared_ptr<arrow::RecordBatch> unread_;
  uint64_t rows_read_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenParquet(const std::string& path,
                                                    const ReadOptions& options) {
  return CatchErrors(Escape(path), [&]() -> std::unique_ptr<Source> {
    return std::make_unique<ParquetSource>(path, options);
  });
}

}  // namespace sparch::score
