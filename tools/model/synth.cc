#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/json.h"
#include "base/status.h"
#include "tools/model/commands.h"
#include "tools/model/publish_folder.h"
#include "tools/model/workload.h"

namespace sparch::tools {
namespace {

std::string JsonRow(const SideSample& row) {
  std::string text = "{";
  auto ids = row.ids.begin();
  for (size_t k = 0; k < row.keys.size(); ids += row.lengths[k++]) {
    text += Cat(k > 0 ? ", " : "", JsonString(row.keys[k]), ": [",
                absl::StrJoin(ids, ids + row.lengths[k], ", "), "]");
  }
  return text + "}";
}

std::string ExampleRequest(const Workload& workload, int32_t candidates, uint64_t seed) {
  std::mt19937_64 random(seed);
  const auto row = [&](bool request_only) {
    return JsonRow(SampleSide(workload, request_only, 1, /*uniform_ids=*/false, random));
  };
  std::string text = Cat(R"({"request": )", row(true), ",\n", R"( "candidates": [)");
  for (int32_t i = 0; i < candidates; ++i) text += Cat(i > 0 ? "," : "", "\n  ", row(false));
  return text + "]}\n";
}

}  // namespace

absl::Status Synth(const SynthOptions& options, std::ostream& out) {
  const absl::StatusOr<Workload> workload = MakeWorkload(options.workload, options.scale);
  if (!workload.ok()) return workload.status();
  uint64_t bytes = 0;
  for (const TableInfo& table : workload->tables) bytes += table.bytes();
  const int32_t candidates = options.candidates.value_or(workload->candidates);

  absl::Status status = PublishFolder(options.folder, bytes, [&](const std::string& folder) {
    absl::Status written = WriteModel(*workload, folder, options.seed);
    if (!written.ok()) return written;
    return WriteText(folder + "/request.json", ExampleRequest(*workload, candidates, options.seed));
  });
  if (!status.ok()) return status;
  out << "wrote " << Escape(options.folder) << ": " << workload->tables.size() << " tables, "
      << FormatBytes(bytes) << ", and request.json with " << candidates << " candidates\n";
  return absl::OkStatus();
}

}  // namespace sparch::tools
