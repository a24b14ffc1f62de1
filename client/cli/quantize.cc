#include "kernels/quantize.h"

#include <algorithm>
#include <deque>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "client/cli/commands.h"
#include "client/cli/publish_folder.h"
#include "client/cli/text_table.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/files/model_folder.h"
#include "sparse_arch/files/safetensors.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/golden/renew.h"

namespace sparch::cli {
namespace {

// One tensor on its way into the new folder.
class Conversion {
 public:
  Conversion(const TableFile& file, RowFormat format)
      : from_(file.info()), format_(format), file_(file) {}

  size_t stride() const {
    return format_ == from_.format ? from_.stride : RowBytes(format_, from_.dim);
  }

  // Rows are asked for in order, so the source is read once, and its checksum checked.
  absl::Status Fill(uint64_t first_row, std::span<std::byte> out) {
    for (size_t row = first_row, at = 0; at < out.size(); ++row, at += stride()) {
      if (row == block_.first_row + block_.rows) {
        if (auto status = ReadNextBlock(); !status.ok()) return At(status, Quote(from_.name));
      }
      const std::byte* source = &rows_[(row - block_.first_row) * from_.stride];
      if (format_ == from_.format) {
        std::copy_n(source, from_.stride, &out[at]);
        continue;
      }
      values_.resize(from_.dim);
      DecodeFloatRow(from_.format, source, values_);
      if (!EncodeRow(values_, format_, &out[at])) {
        return Invalid("table ", Quote(from_.name), ": row ", row,
                       " has a value that is not finite, or too large for ",
                       v1::RowFormat_Name(ToProto(format_)));
      }
    }
    if (first_row + out.size() / stride() == static_cast<size_t>(from_.rows))
      rows_ = std::vector<std::byte>();
    return absl::OkStatus();
  }

 private:
  absl::Status ReadNextBlock() {
    block_ = reader_.block(next_block_);
    rows_.resize(block_.rows * from_.stride);
    absl::Status status = reader_.Read(next_block_++, rows_.data());
    return status.ok() && next_block_ == reader_.blocks() ? reader_.Finish() : status;
  }

  const TableInfo& from_;
  const RowFormat format_;
  const TableFile& file_;
  TableReader reader_{file_};
  size_t next_block_ = 0;
  TableReader::Block block_{0, 0};
  std::vector<std::byte> rows_;
  std::vector<float> values_;
};

// The tensors of the new folder, and its config.
class Derived {
 public:
  Derived(const ModelFolder& source, const std::vector<RowFormat>& formats)
      : config_(source.config) {
    for (size_t t = 0; t < source.tables.size(); ++t) {
      v1::TableConfig& table = *config_.mutable_tables(static_cast<int>(t));
      table.set_format(ToProto(formats[t]));
      table.set_dim(source.tables[t].info().dim);
      Add(table, "table/" + table.name(), source.tables[t], formats[t], DtypeOf(formats[t]));
      if (const auto& map = source.id_maps[t]) {
        Add(*table.mutable_id_map()->mutable_ids(), "ids/" + table.name(), map->ids,
            map->ids.info().format, "I64");
        Add(*table.mutable_id_map()->mutable_rows(), "rows/" + table.name(), map->rows,
            map->rows.info().format, "I64");
      }
    }
    for (v1::Collection& collection : *config_.mutable_collections()) {
      for (v1::Lookup& lookup : *collection.mutable_lookups()) {
        if (!lookup.has_position_weights()) continue;
        const TableFile& file = source.position_weights.at(TensorId(lookup.position_weights()));
        Add(*lookup.mutable_position_weights(), Cat("positions/", tensors_.size()), file,
            RowFormat::kFp32, "F32");
      }
    }
  }

  uint64_t bytes() const { return bytes_; }

  // Returns the new golden requests, if `old` has any.
  absl::StatusOr<v1::GoldenRequests> Write(const std::string& folder,
                                           const v1::GoldenRequests& old) {
    const auto checksums = WriteSafetensors(Cat(folder, "/", kDefaultTableFile), tensors_);
    if (!checksums.ok()) return checksums.status();
    for (size_t i = 0; i < checksums_.size(); ++i) *checksums_[i] = (*checksums)[i];
    config_.clear_golden();
    if (auto status = WriteConfig(folder, config_); !status.ok()) return status;
    if (old.requests().empty()) return old;

    absl::StatusOr<v1::GoldenRequests> golden = RenewGolden(folder, old);
    if (!golden.ok()) return golden;
    config_.set_golden("golden.binpb");
    std::error_code ignored;  // the write below would then fail
    std::filesystem::remove(Cat(folder, "/", kConfigFile), ignored);
    absl::Status status =
        WriteText(Cat(folder, "/", config_.golden()), golden->SerializeAsString());
    if (status.ok()) status = WriteConfig(folder, config_);
    if (!status.ok()) return status;
    return golden;
  }

 private:
  template <typename Reference>
  void Add(Reference& reference, const std::string& name, const TableFile& file, RowFormat format,
           std::string_view dtype) {
    Conversion& conversion = conversions_.emplace_back(file, format);
    const auto rows = static_cast<uint64_t>(file.info().rows);
    std::vector<uint64_t> shape = {rows};
    if constexpr (std::is_same_v<Reference, v1::TableConfig>) {
      shape.push_back(conversion.stride() / std::max<size_t>(ElementBits(format) / 8, 1));
    }
    tensors_.push_back(
        {name, std::string(dtype), shape, std::bind_front(&Conversion::Fill, &conversion)});
    bytes_ += rows * conversion.stride();
    reference.clear_file();
    reference.set_tensor(name);
    checksums_.push_back(reference.mutable_checksum());
  }

  v1::ModelConfig config_;
  std::deque<Conversion> conversions_;
  std::vector<TensorToWrite> tensors_;
  std::vector<std::string*> checksums_;  // in config_
  uint64_t bytes_ = 0;
};

absl::StatusOr<std::vector<RowFormat>> ChooseFormats(const QuantizeOptions& options,
                                                     const Schema& schema) {
  v1::RowFormat target = v1::ROW_FORMAT_UNSPECIFIED;
  if (!v1::RowFormat_Parse(absl::AsciiStrToUpper(options.format), &target) ||
      target == v1::ROW_FORMAT_UNSPECIFIED) {
    return Invalid("unknown format ", Quote(options.format));
  }
  for (const std::string& name : options.tables) {
    const auto table = std::ranges::find(schema.tables, name, &TableInfo::name);
    if (table == schema.tables.end()) return Invalid("unknown table ", Quote(name));
    if (ElementBits(table->format) <= 8)
      return Invalid("table ", Quote(name), " is quantised already");
  }
  std::vector<RowFormat> formats;
  bool any = false;
  for (const TableInfo& table : schema.tables) {
    const bool chosen =
        ElementBits(table.format) > 8 &&
        (options.tables.empty() || std::ranges::count(options.tables, table.name) > 0);
    formats.push_back(chosen ? FromProto(target) : table.format);
    any |= chosen;
  }
  if (!any) return Invalid("every table is quantised already; start from the float model");
  return formats;
}

absl::Status CopyHead(const std::filesystem::path& from, const std::string& name,
                      const std::filesystem::path& to) {
  std::error_code error;
  std::filesystem::create_directories((to / name).parent_path(), error);
  std::filesystem::copy_file(from / name, to / name, error);
  return error ? Invalid("cannot copy the head ", Quote(name), ": ", error.message())
               : absl::OkStatus();
}

// Renewed golden requests would otherwise vouch for a model that was wrong before.
absl::Status CheckSource(const std::string& folder, const v1::GoldenRequests& golden) {
  absl::StatusOr<v1::GoldenRequests> exact = RenewGolden(folder, golden);
  return exact.ok() ? CheckKeyErrors(CompareGolden(golden, *exact)) : exact.status();
}

}  // namespace

absl::Status Quantize(const QuantizeOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> source = ModelFolder::Open(options.source);
  if (!source.ok()) return source.status();
  const absl::StatusOr<std::vector<RowFormat>> formats = ChooseFormats(options, source->schema);
  if (!formats.ok()) return formats.status();
  if (auto status = CheckSource(options.source, source->golden); !status.ok())
    return At(status, Escape(options.source));

  Derived derived(*source, *formats);
  absl::StatusOr<v1::GoldenRequests> golden;
  absl::Status status =
      PublishFolder(options.folder, derived.bytes(), [&](const std::string& folder) {
        if (source->config.has_head()) {
          if (auto copied = CopyHead(options.source, source->config.head().file(), folder);
              !copied.ok())
            return copied;
        }
        golden = derived.Write(folder, source->golden);
        return golden.status();
      });
  if (!status.ok()) return status;

  out << "wrote " << Escape(options.folder) << ": " << FormatBytes(derived.bytes()) << '\n';
  if (golden->requests().empty()) return absl::OkStatus();
  TextTable table({"KEY", "LARGEST CHANGE ON THE GOLDEN REQUESTS"});
  for (const KeyError& key : CompareGolden(source->golden, *golden)) {
    table.Add({key.key, absl::StrFormat("%.1e", key.largest)});
  }
  table.Print(out << '\n');
  return absl::OkStatus();
}

}  // namespace sparch::cli
