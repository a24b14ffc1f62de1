#include "absl/strings/str_format.h"
#include "base/resources.h"
#include "base/status.h"
#include "sparch/devices.h"
#include "sparse_arch/golden/golden.h"
#include "sparse_arch/stores/ssd_store.h"
#include "sparse_arch/updates/update_log.h"
#include "tools/cli/commands.h"
#include "tools/cli/text_table.h"

namespace sparch::cli {

absl::Status Verify(const VerifyOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> folder =
      ModelFolder::Open(options.folder, ModelFolder::kServing);
  if (!folder.ok()) return folder.status();
  const auto updates = ReplayUpdates(
      *folder, [](const Update& /*update*/, int64_t /*sequence*/) { return absl::OkStatus(); });
  if (!updates.ok()) return updates.status();
  if (*updates > 0) out << *updates << " updates, all whole and made for this base\n";
  const auto engine = Engine::Load(*folder, {.executor = MakeCpuExecutor(UsableCores())});
  if (!engine.ok()) return engine.status();
  for (const v1::TableConfig& table : folder->config.tables()) {
    const std::string& database = table.store().folder();
    if (database.empty()) continue;
    if (auto status = VerifySsdStore(Cat(folder->path, "/", database)); !status.ok())
      return At(status, "table ", Quote(table.name()));
  }
  const v1::GoldenRequests& golden = (*engine)->golden();
  if (golden.requests().empty()) {
    return absl::FailedPreconditionError(
        Cat(Escape(options.folder),
            " loads, and matches any checksums that it has, "
            "but has no golden requests; sparch.export writes them"));
  }
  const absl::StatusOr<std::vector<KeyError>> errors = ReplayGolden(**engine);
  if (!errors.ok()) return At(errors.status(), Escape(options.folder));

  out << golden.requests_size() << " golden requests, answered by " << Escape(golden.source())
      << "\n\n";
  TextTable table({"KEY", "VALUES", "LARGEST ERROR", "LARGEST TOLERANCE", "RESULT"});
  for (const KeyError& key : *errors) {
    table.Add({key.key, Cat(key.values), absl::StrFormat("%.1e", key.largest),
               absl::StrFormat("%.1e", key.largest_tolerance),
               key.ok() ? "ok" : Cat(key.wrong, " WRONG")});
  }
  table.Print(out);
  const absl::Status status = CheckKeyErrors(*errors);
  return status.ok() ? status : At(status, Escape(options.folder));
}

}  // namespace sparch::cli
