#include <arrow/array.h>
#include <arrow/array/concatenate.h>
#include <arrow/builder.h>
#include <arrow/config.h>
#include <arrow/io/file.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <arrow/ipc/writer.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/writer.h>

#include "base/mutex.h"
#include "tools/score/arrow_errors.h"
#include "tools/score/parquet.h"

namespace sparch::score {
namespace {

using ArrayPtr = std::shared_ptr<arrow::Array>;

// A row group is held in memory until it ends.
constexpr int64_t kGroupBytes = int64_t{32} << 20;
constexpr int64_t kGroupRows = int64_t{1} << 18;

ArrayPtr Lists(const ArrayPtr& items, size_t count, const std::function<size_t(size_t)>& start) {
  arrow::Int32Builder offsets;
  for (size_t i = 0; i <= count; ++i) {
    if (start(i) > INT32_MAX) throw std::runtime_error("an output has too many values for a list");
    OrThrow(offsets.Append(static_cast<int32_t>(start(i))));
  }
  return OrThrow(arrow::ListArray::FromArrays(*OrThrow(offsets.Finish()), *items));
}

ArrayPtr OutputArray(const Layout::Output& output, const Block::Values& values) {
  if (output.marks_unknown) {
    arrow::Int32Builder marks;
    for (const float mark : values.floats) OrThrow(marks.Append(static_cast<int32_t>(mark)));
    return OrThrow(marks.Finish());
  }
  arrow::FloatBuilder floats;
  OrThrow(floats.AppendValues(values.floats));
  ArrayPtr array = OrThrow(floats.Finish());
  const size_t unit = output.depth == 2 ? output.width : 1;
  if (output.depth == 2)
    array = Lists(array, values.floats.size() / unit, [&](size_t i) { return i * unit; });
  if (output.depth > 0)
    array =
        Lists(array, values.starts.size() - 1, [&](size_t i) { return values.starts[i] / unit; });
  return array;
}

ArrayPtr TextArray(const Block& block, size_t kept) {
  arrow::StringBuilder texts;
  for (const uint32_t row : block.scored) {
    const Column& column = block.rows.columns[kept];
    OrThrow(column.is_json[row] && column.Cell(row).empty() ? texts.AppendNull()
                                                            : texts.Append(column.Cell(row)));
  }
  return OrThrow(texts.Finish());
}

ArrayPtr ScoredRows(const ArrayPtr& array, const Block& block) {
  arrow::ArrayVector runs;
  int64_t start = 0;
  for (const auto& [row, error] : block.rows.errors) {
    runs.push_back(array->Slice(start, static_cast<int64_t>(row) - start));
    start = static_cast<int64_t>(row) + 1;
  }
  runs.push_back(array->Slice(start));
  return runs.size() == 1 ? array : OrThrow(arrow::Concatenate(runs));
}

// A Parquet file cannot be appended to, so the partial output holds an Arrow stream for each block.
class ParquetFormat final : public Format {
 public:
  explicit ParquetFormat(const Layout& layout) : layout_(layout) {}

  absl::StatusOr<std::string> Encode(const Block& block) const override {
    return CatchErrors(block.rows.file, [&] {
      const std::shared_ptr<arrow::RecordBatch> batch = MakeBatch(block);
      CheckSchema(batch->schema());
      const auto bytes = OrThrow(arrow::io::BufferOutputStream::Create());
      const auto writer = OrThrow(arrow::ipc::MakeStreamWriter(bytes, batch->schema()));
      OrThrow(writer->WriteRecordBatch(*batch));
      OrThrow(writer->Close());
      return OrThrow(bytes->Finish())->ToString();
    });
  }

  absl::StatusOr<std::string> Finish(const std::string& partial) const override {
    return CatchErrors("cannot write the Parquet file", [&] {
      const auto in = OrThrow(arrow::io::ReadableFile::Open(partial));
      const auto out = OrThrow(arrow::io::FileOutputStream::Open(partial + ".parquet"));
      const auto next = [&]() -> std::shared_ptr<arrow::RecordBatch> {
        if (OrThrow(in->Tell()) == OrThrow(in->GetSize())) return nullptr;
        return OrThrow(OrThrow(arrow::ipc::RecordBatchStreamReader::Open(in))->ToRecordBatches())
            .at(0);
      };
      std::shared_ptr<arrow::RecordBatch> batch = next();
      const auto schema =
          (batch ? batch
                 : MakeBatch({.outputs = std::vector<Block::Values>(layout_.outputs.size())}))
              ->schema();
      const auto writer = OpenWriter(*schema, out);
      for (int64_t group_start = 0; batch != nullptr; batch = next()) {
        CheckSchema(batch->schema());
        OrThrow(writer->WriteRecordBatch(*batch));
        if (OrThrow(in->Tell()) - group_start < kGroupBytes) continue;
        group_start = OrThrow(in->Tell());
        if (group_start < OrThrow(in->GetSize())) OrThrow(writer->NewBufferedRowGroup());
      }
      OrThrow(writer->Close());
      OrThrow(out->Close());
      return partial + ".parquet";
    });
  }

 private:
  void CheckSchema(const std::shared_ptr<arrow::Schema>& schema) const {
    const MutexLock lock(mutex_);
    if (first_ == nullptr) first_ = schema;
    for (int i = 0; i < schema->num_fields(); ++i) {
      const arrow::Field& field = *schema->field(i);
      if (field.Equals(first_->field(i))) continue;
      throw std::runtime_error(Cat("kept column ", Quote(field.name()), " is ",
                                   field.type()->ToString(), " here, but ",
                                   first_->field(i)->type()->ToString(), " in another input"));
    }
  }

  std::shared_ptr<arrow::RecordBatch> MakeBatch(const Block& block) const {
    arrow::FieldVector fields;
    arrow::ArrayVector arrays;
    const auto add = [&](const std::string& name, ArrayPtr array) {
      fields.push_back(arrow::field(name, array->type()));
      arrays.push_back(std::move(array));
    };
    const auto* typed = static_cast<const arrow::ArrayVector*>(block.rows.typed.get());
    for (size_t k = 0; k < layout_.kept.size(); ++k)
      add(layout_.wanted[layout_.kept[k]].name,
          typed != nullptr ? ScoredRows((*typed)[k], block) : TextArray(block, layout_.kept[k]));
    for (size_t o = 0; o < layout_.outputs.size(); ++o)
      add(layout_.outputs[o].name, OutputArray(layout_.outputs[o], block.outputs[o]));
    return arrow::RecordBatch::Make(arrow::schema(fields), std::ssize(block.scored), arrays);
  }

  std::unique_ptr<parquet::arrow::FileWriter> OpenWriter(
      const arrow::Schema& schema, const std::shared_ptr<arrow::io::OutputStream>& out) const {
    parquet::WriterProperties::Builder properties;
    properties.max_row_group_length(kGroupRows)
        ->compression(parquet::Compression::SNAPPY)
        ->disable_dictionary();
    for (const size_t kept : layout_.kept) properties.enable_dictionary(layout_.wanted[kept].name);
    return OrThrow(parquet::arrow::FileWriter::Open(
        schema, arrow::default_memory_pool(), out, properties.build(),
        parquet::ArrowWriterProperties::Builder().store_schema()->build()));
  }

  const Layout& layout_;
  mutable Mutex mutex_;
  mutable std::shared_ptr<arrow::Schema> first_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<std::unique_ptr<Format>> MakeParquetFormat(const Layout& layout) {
  return std::make_unique<ParquetFormat>(layout);
}

std::string ArrowLibrary() { return "Arrow " + arrow::GetBuildInfo().version_string; }

}  // namespace sparch::score
