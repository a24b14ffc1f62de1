#include "tools/score/job.h"

#include <unistd.h>

#include <filesystem>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/mutex.h"
#include "base/status.h"
#include "sparse_arch/files/checksum.h"
#include "sparse_arch/version.h"
#include "tools/score/inputs.h"
#include "tools/score/names.h"
#include "tools/score/parquet.h"
#include "tools/score/spool.h"

namespace sparch::score {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kSaveInterval(1);
constexpr std::chrono::milliseconds kProgressInterval(200);

std::string Extension(const std::string& path) { return fs::path(Fold(path)).extension(); }

absl::StatusOr<std::unique_ptr<Format>> MakeFormat(const Options& options, const Layout& layout) {
  const std::string extension = Extension(options.output);
  if (extension == ".parquet") return MakeParquetFormat(layout);
  if (extension == ".jsonl" || extension == ".ndjson") return MakeJsonLinesFormat(layout);
  if (extension == ".csv" || extension == ".tsv")
    return MakeCsvFormat(layout, extension == ".csv" ? ',' : '\t', options.syntax.list_separator);
  return Invalid("--output must end in .parquet, .jsonl, .csv or .tsv");
}

// Before the work, not after it.
absl::Status CheckDestinations(const Options& options) {
  std::error_code error;
  std::vector<std::string> others = options.inputs;
  for (const std::string& path : {options.output, options.bad_rows}) {
    if (path.empty()) continue;
    const fs::path whole = fs::weakly_canonical(fs::absolute(path, error), error);
    for (const std::string& other : others) {
      if (whole == fs::weakly_canonical(fs::absolute(other, error), error))
        return Invalid(Escape(path), " would overwrite ", Escape(other));
    }
    if (fs::exists(path, error) && !fs::is_regular_file(path, error))
      return Invalid(Escape(path), " is not a regular file");
    if (access(whole.parent_path().c_str(), W_OK) != 0) return ErrnoError(Escape(path));
    others.push_back(path);
  }
  return absl::OkStatus();
}

std::string JobName(const Options& options, const Inputs& inputs, const Scorer& scorer) {
  const v1::ModelMetadata& model = scorer.model();
  if (inputs.signature().empty()) return "";
  const auto list = [](const std::vector<std::string>& items) {
    return absl::StrJoin(items, "\n");
  };
  const std::string facts = absl::StrJoin(
      std::tuple(VersionNumber(), inputs.signature(), model.model(), model.version(),
                 scorer.signature(), options.bad_rows, list(options.outputs), list(options.keep),
                 options.header, list(options.columns), int{options.delimiter},
                 options.syntax.list_separator, options.syntax.hex_ids,
                 options.syntax.decimal_comma, options.shard, options.shards),
      "\f");
  return HashOf(std::as_bytes(std::span(facts)));
}

// Each thread in turn reads a block, then scores and encodes it alone, and leaves it to be written
// in order.
class Pipeline {
 public:
  struct Parts {
    const Options& options;
    const Hooks& hooks;
    const Layout& layout;
    const Format& format;
    Scorer& scorer;
    Inputs& inputs;
    Spool& spool;
  };

  // `rows` are those of the shard, done or not, if that is known.
  Pipeline(const Parts& parts, std::optional<uint64_t> rows)
      : parts_(parts),
        rows_(rows),
        unread_(rows.value_or(UINT64_MAX) - parts.spool.progress().rows) {}

  absl::Status Run() {
    std::vector<std::jthread> threads(static_cast<size_t>(parts_.options.threads));
    MutexLock lock(write_mutex_);
    working_ = threads.size();
    for (std::jthread& thread : threads) thread = std::jthread([this] { Work(); });
    // This thread does the waiting for the disk, so that the others need not.
    for (Clock::time_point saved; working_ > 0;) {
      lock.WaitFor(worker_left_, kProgressInterval);
      const Spool::Progress reached = parts_.spool.progress();
      const double fraction = rows_ ? static_cast<double>(reached.rows) /
                                          static_cast<double>(std::max<uint64_t>(*rows_, 1))
                                    : fraction_;
      absl::Status status;
      lock.Without([&] {
        parts_.hooks.progress(reached.rows, parts_.inputs.signature().empty()
                                                ? std::nullopt
                                                : std::optional(fraction));
        if (reached.rows == 0 || Clock::now() - saved < kSaveInterval) return;
        status = parts_.spool.Save(reached);
        saved = Clock::now();
      });
      failure_.Update(status);
    }
    return failure_;
  }

 private:
  struct Turn {
    uint64_t number = 0;
    double fraction = 0;
    absl::Status status;
    Block block;
    std::string data;
  };

  void Work() {
    Features features(parts_.layout, parts_.options.syntax);
    for (Turn turn; Read(turn); turn = {}) {
      if (turn.status.ok()) turn.status = Score(features, turn);
      MutexLock lock(write_mutex_);
      if (!turn.status.ok()) stopping_ = true;
      const uint64_t number = turn.number;
      scored_.emplace(number, std::move(turn));
      for (auto next = scored_.begin(); next != scored_.end() && next->first == written_;
           next = scored_.erase(next)) {
        if (failure_.ok())
          failure_ = next->second.status.ok() ? Write(next->second) : next->second.status;
        if (!failure_.ok()) stopping_ = true;
        ++written_;
        block_written_.notify_all();
      }
      // So that a block which is slow does not let the others pile up behind it.
      while (number >= written_ + 2 * static_cast<uint64_t>(parts_.options.threads))
        lock.Wait(block_written_);
    }
    const MutexLock lock(write_mutex_);
    --working_;
    worker_left_.notify_one();
  }

  bool Read(Turn& turn) {
    const MutexLock lock(read_mutex_);
    if (stopping_) return false;
    absl::StatusOr<Rows> rows =
        parts_.inputs.Read(std::min<uint64_t>(parts_.layout.block_rows, unread_));
    if (!rows.ok() || rows->size() == 0) stopping_ = true;
    if (rows.ok() && rows->size() == 0) return false;
    turn.number = read_++;
    turn.fraction = parts_.inputs.fraction();
    turn.status = rows.status();
    if (rows.ok()) turn.block.rows = *std::move(rows);
    unread_ -= turn.block.rows.size();
    return true;
  }

  absl::Status Score(Features& features, Turn& turn) const {
    Rows& rows = turn.block.rows;
    for (const size_t kept : parts_.layout.kept) {
      for (size_t row = 0; parts_.format.needs_utf8() && row < rows.size(); ++row) {
        if (IsUtf8(rows.columns[kept].Cell(row))) continue;
        rows.faults.try_emplace(row, Fault{parts_.layout.wanted[kept].name,
                                           "its text is not UTF-8; save the file as that"});
      }
    }
    const bool strict = parts_.options.bad_rows.empty();
    if (auto status = ScoreBlock(parts_.layout, features, parts_.scorer, strict, turn.block);
        !status.ok())
      return status;
    if (strict && !rows.faults.empty()) {
      const auto& [row, fault] = *rows.faults.begin();
      return Invalid(rows.file, ": ", rows.unit, " ", rows.places[row],
                     fault.column.empty() ? "" : Cat(", column ", Quote(fault.column)), ": ",
                     fault.why, " (--bad-rows FILE sets such rows aside)");
    }
    absl::StatusOr<std::string> data = parts_.format.Encode(turn.block);
    if (!data.ok()) return data.status();
    turn.data = *std::move(data);
    return absl::OkStatus();
  }

  absl::Status Write(const Turn& turn) ABSL_EXCLUSIVE_LOCKS_REQUIRED(write_mutex_) {
    const Rows& rows = turn.block.rows;
    const std::string bad = rows.faults.empty()
                                ? ""
                                : EncodeBadRows(rows, Extension(parts_.options.bad_rows) == ".csv");
    fraction_ = turn.fraction;
    return parts_.spool.Append(rows.size(), turn.data, rows.faults.size(), bad);
  }

  const Parts parts_;
  const std::optional<uint64_t> rows_;
  std::atomic<bool> stopping_ = false;

  Mutex read_mutex_;
  uint64_t unread_ ABSL_GUARDED_BY(read_mutex_);
  uint64_t read_ ABSL_GUARDED_BY(read_mutex_) = 0;  // blocks

  Mutex write_mutex_;
  std::condition_variable block_written_;
  std::map<uint64_t, Turn> scored_ ABSL_GUARDED_BY(write_mutex_);
  uint64_t written_ ABSL_GUARDED_BY(write_mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(write_mutex_);
  double fraction_ ABSL_GUARDED_BY(write_mutex_) = 0;
  std::condition_variable worker_left_;
  size_t working_ ABSL_GUARDED_BY(write_mutex_) = 0;
};

struct Shard {
  uint64_t first = 0;
  std::optional<uint64_t> rows;
};

// Shards are consecutive, so that their outputs, end to end, are the whole job's.
absl::StatusOr<Shard> FindShard(const Options& options, const ReadOptions& reading,
                                const Inputs& inputs) {
  if (options.shards == 1) return Shard();
  if (inputs.signature().empty())
    return Invalid("--shard counts the rows first, so it cannot read a pipe");
  absl::StatusOr<Inputs> again = Inputs::Open(options.inputs, reading);
  const absl::StatusOr<uint64_t> total = again.ok() ? again->Skip(UINT64_MAX) : again.status();
  if (!total.ok()) return total.status();
  const auto start = [&](uint64_t shard) {
    return *total / options.shards * shard + std::min(shard, *total % options.shards);
  };
  return Shard{start(options.shard), start(options.shard + 1) - start(options.shard)};
}

absl::Status ScoreAll(const Options& options, const Hooks& hooks, Scorer& scorer, Spool& spool,
                      Summary& summary) {
  const absl::StatusOr<Layout> layout = Layout::Make(scorer.model(), options);
  if (!layout.ok()) return layout.status();
  const auto format = MakeFormat(options, *layout);
  if (!format.ok()) return format.status();
  const auto header =
      options.header.empty() ? std::vector<std::string>() : ExpandNames(options.header);
  if (!header.ok()) return At(header.status(), "--columns");
  const ReadOptions reading{layout->wanted,
                            *header,
                            options.delimiter,
                            !options.bad_rows.empty(),
                            Extension(options.output) == ".parquet",
                            layout->feature_columns};
  absl::StatusOr<Inputs> inputs = Inputs::Open(options.inputs, reading);
  if (!inputs.ok()) return inputs.status();
  const absl::StatusOr<Shard> shard = FindShard(options, reading, *inputs);
  if (!shard.ok()) return shard.status();

  absl::Status status = spool.Begin(JobName(options, *inputs, scorer), scorer.model().version());
  summary.resumed_rows = spool.progress().rows;
  if (status.ok() && summary.resumed_rows == 0)
    status = spool.Append(0, (*format)->Header(), 0,
                          BadRowsHeader(Extension(options.bad_rows) == ".csv"));
  if (status.ok()) status = inputs->Skip(shard->first + summary.resumed_rows).status();
  if (status.ok())
    status =
        Pipeline({options, hooks, *layout, **format, scorer, *inputs, spool}, shard->rows).Run();
  summary.blank_rows = inputs->blank_rows();
  // The input must change before another run can do better, and that is then another job.
  if (absl::IsInvalidArgument(status)) {
    spool.Abandon();
    return status;
  }
  status.Update(spool.Save(spool.progress()));
  if (!status.ok()) return status;
  const absl::StatusOr<std::string> finished = (*format)->Finish(spool.data_path());
  return finished.ok() ? spool.Publish(*finished, options.bad_rows) : finished.status();
}

}  // namespace

absl::StatusOr<Summary> RunJob(const Options& options, const Hooks& hooks) {
  absl::Status status = MakeFormat(options, Layout()).status();
  if (status.ok()) status = CheckDestinations(options);
  if (!status.ok()) return status;
  const absl::StatusOr<std::unique_ptr<Spool>> spool = Spool::Open(options.output);
  if (!spool.ok()) return spool.status();
  const absl::StatusOr<std::unique_ptr<Scorer>> scorer =
      hooks.open_scorer((*spool)->progress().version);
  if (!scorer.ok()) return scorer.status();

  Summary summary{.model = (*scorer)->model().model(), .version = (*scorer)->model().version()};
  if (status = ScoreAll(options, hooks, **scorer, **spool, summary); !status.ok()) return status;
  summary.bad_rows = (*spool)->progress().bad_rows;
  summary.rows = (*spool)->progress().rows - summary.bad_rows;
  return summary;
}

}  // namespace sparch::score
