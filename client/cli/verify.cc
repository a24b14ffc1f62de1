#include "absl/strings/str_format.h"
#include "base/resources.h"
#include "base/status.h"
#include "client/cli/commands.h"
#include "client/cli/text_table.h"
#include "sparse_arch/executors/cpu_executor.h"
#include "sparse_arch/golden/golden.h"

namespace sparch::cli {

absl::Status Verify(const VerifyOptions& options, std::ostream& out) {
  const auto engine = Engine::Load(options.folder, {.executor = MakeCpuExecutor(UsableCores())});
  if (!engine.ok()) return engine.status();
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
