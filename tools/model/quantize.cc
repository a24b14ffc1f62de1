#include "kernels/quantize.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/golden/golden.h"
#include "tools/common/text_table.h"
#include "tools/model/commands.h"
#include "tools/model/model_copy.h"
#include "tools/model/publish_folder.h"

namespace sparch::tools {
namespace {

ModelCopy::Rewrite ToFormat(const TableInfo& table, RowFormat format) {
  const auto make = [from = table.format, format, values = std::vector<float>(table.dim)](
                        int64_t row, const std::byte* source, std::byte* to) mutable {
    DecodeFloatRow(from, source, values);
    if (EncodeRow(values, format, to)) return absl::OkStatus();
    return Invalid("row ", row, " has a value that is not finite, or too large for ",
                   v1::RowFormat_Name(ToProto(format)));
  };
  return {format, RowBytes(format, table.dim), make};
}

absl::Status ChooseTables(const QuantizeOptions& options, ModelCopy& copy) {
  const Schema& schema = copy.source.schema;
  v1::RowFormat target = v1::ROW_FORMAT_UNSPECIFIED;
  if (!v1::RowFormat_Parse(absl::AsciiStrToUpper(options.format), &target) ||
      target == v1::ROW_FORMAT_UNSPECIFIED) {
    return Invalid("unknown format ", Quote(options.format));
  }
  for (const std::string& name : options.tables) {
    const auto table = std::ranges::find(schema.tables, name, &TableInfo::name);
    if (table == schema.tables.end()) return Invalid("unknown table ", Quote(name));
    if (!IsFloat(table->format)) return Invalid("table ", Quote(name), " is quantised already");
  }
  bool any = false;
  for (size_t t = 0; t < schema.tables.size(); ++t) {
    const TableInfo& table = schema.tables[t];
    if (!IsFloat(table.format) ||
        (!options.tables.empty() && std::ranges::count(options.tables, table.name) == 0))
      continue;
    v1::TableConfig& config = *copy.config.mutable_tables(static_cast<int>(t));
    if (config.has_store()) {
      return Invalid("table ", Quote(table.name),
                     " is imported; quantise it before that, or name the others with --table");
    }
    any = true;
    if (table.format == FromProto(target)) continue;
    config.clear_state_offset();
    copy.rewrites.emplace(t, ToFormat(table, FromProto(target)));
  }
  return any ? absl::OkStatus()
             : Invalid("every table is quantised already; start from the float model");
}

}  // namespace

absl::Status Quantize(const QuantizeOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> source = OpenWithoutUpdates(options.source);
  if (!source.ok()) return source.status();
  ModelCopy copy{*source};
  if (auto status = ChooseTables(options, copy); !status.ok()) return status;
  absl::StatusOr<v1::GoldenRequests> golden;
  absl::Status status = PublishFolder(options.folder, copy.bytes(), [&](const std::string& folder) {
    golden = copy.Write(folder, /*renew_golden=*/true);
    return golden.status();
  });
  if (!status.ok()) return status;

  out << "wrote " << Escape(options.folder) << ": " << FormatBytes(copy.bytes()) << '\n';
  if (golden->requests().empty()) return absl::OkStatus();
  TextTable table({"KEY", "LARGEST CHANGE ON THE GOLDEN REQUESTS"});
  for (const KeyError& key : CompareGolden(source->golden, *golden)) {
    table.Add({key.key, absl::StrFormat("%.1e", key.largest)});
  }
  table.Print(out << '\n');
  return absl::OkStatus();
}

}  // namespace sparch::tools
