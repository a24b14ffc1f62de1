#include "base/status.h"
#include "sparse_arch/updates/update_log.h"
#include "tools/model/commands.h"

namespace sparch::tools {

absl::Status Publish(const PublishOptions& options, std::ostream& out) {
  const absl::StatusOr<ModelFolder> folder = ModelFolder::Open(options.folder);
  if (!folder.ok()) return folder.status();
  if (!folder->schema.is_mutable())
    return Invalid(Escape(options.folder), " has no table that is marked `mutable: true`");
  const absl::StatusOr<File> file = File::Open(options.file);
  const absl::StatusOr<UpdateStamp> stamp = file.ok() ? ReadUpdateStamp(*file) : file.status();
  if (!stamp.ok()) return stamp.status();
  const absl::StatusOr<Update> update = ReadUpdate(*file, *folder);
  if (!update.ok()) return update.status();
  size_t ids = 0;
  for (const TableUpdate& table : update->tables)
    ids += table.admit_ids.size() + table.evict_ids.size();
  if (update->rows() + ids == 0 && update->head == nullptr)
    return Invalid(file->path(), ": it changes nothing");

  const absl::StatusOr<std::string> base = BaseFingerprint(*folder);
  if (!base.ok()) return base.status();
  if (!options.rebase && !stamp->base.empty() && stamp->base != *base &&
      stamp->base != folder->schema.fingerprint) {
    return absl::FailedPreconditionError(Cat(file->path(), ": it was made for the base model ",
                                             Quote(stamp->base), ", but this one is ", *base,
                                             "; if this is a snapshot of that, use --rebase"));
  }
  const absl::StatusOr<int64_t> sequence = PublishUpdate(*folder, *base, *update);
  if (!sequence.ok()) return sequence.status();
  out << "published update " << *sequence << " of " << Escape(options.folder) << ": "
      << update->rows() << " rows" << (ids > 0 ? Cat(", ", ids, " ids admitted or evicted") : "")
      << (update->head != nullptr ? ", a new head" : "") << '\n';
  return absl::OkStatus();
}

}  // namespace sparch::tools
