#include <unistd.h>

#include <filesystem>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/json.h"
#include "base/status.h"
#include "client/cli/commands.h"
#include "client/cli/workload.h"
#include "sparse_arch/files/config.h"

namespace sparch::cli {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRequestFile = "request.json";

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

// Renames `staging` to `folder`. If that exists it may be a mount point or someone's current
// folder, so it stays and the files move, with the config, which makes it a model, last.
void MoveInto(const fs::path& staging, const fs::path& folder, std::error_code& error) {
  if (staging.parent_path() != folder) return fs::rename(staging, folder, error);
  for (const std::string_view name : {kDefaultTableFile, kRequestFile, kConfigFile}) {
    if (!error) fs::rename(staging / name, folder / name, error);
  }
  if (!error) fs::remove(staging, error);
}

// Has `write` fill a folder that then appears at `path` whole, or not at all.
absl::Status PublishFolder(const fs::path& path, uint64_t bytes,
                           const std::function<absl::Status(const std::string&)>& write) {
  std::error_code error;
  const auto failure = [&] { return Invalid(Escape(path.string()), ": ", error.message()); };
  const fs::path folder = (fs::absolute(path, error) / "").lexically_normal().parent_path();
  const bool exists = fs::exists(folder, error);
  if (exists && !(fs::is_directory(folder, error) && fs::is_empty(folder, error))) {
    return absl::AlreadyExistsError(
        Cat(Escape(path.string()), " exists, and is not an empty folder"));
  }
  const fs::path staging =
      (exists ? folder : folder.parent_path()) / Cat(".sparch-synth-", getpid());
  if (fs::create_directories(staging, error); error) return failure();

  absl::Status status;
  if (const uint64_t room = fs::space(staging, error).available; room < bytes) {
    status = absl::ResourceExhaustedError(Cat(Escape(path.string()), " needs ", FormatBytes(bytes),
                                              ", but the disk has ", FormatBytes(room), " free"));
  } else {
    status = write(staging);
  }
  if (status.ok()) {
    if (MoveInto(staging, folder, error); error) status = failure();
  }
  if (!status.ok()) fs::remove_all(staging, error);
  return status;
}

}  // namespace

absl::Status Synth(const SynthOptions& options, std::ostream& out) {
  const absl::StatusOr<Workload> workload = MakeWorkload(options.workload, options.scale);
  if (!workload.ok()) return workload.status();
  uint64_t bytes = 0;
  for (const TableInfo& table : workload->tables) bytes += table.bytes();
  const int32_t candidates = options.candidates >= 0 ? options.candidates : workload->candidates;

  absl::Status status = PublishFolder(options.folder, bytes, [&](const std::string& folder) {
    absl::Status written = WriteModel(*workload, folder, options.seed);
    if (!written.ok()) return written;
    return WriteText(Cat(folder, "/", kRequestFile),
                     ExampleRequest(*workload, candidates, options.seed));
  });
  if (!status.ok()) return status;
  out << "wrote " << Escape(options.folder) << ": " << workload->tables.size() << " tables, "
      << FormatBytes(bytes) << ", and request.json with " << candidates << " candidates\n";
  return absl::OkStatus();
}

}  // namespace sparch::cli
