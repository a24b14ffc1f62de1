#include "sparse_arch/stores/ssd_store.h"

#include <rocksdb/db.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <array>

#include "base/resources.h"
#include "base/status.h"
#include "sparse_arch/stores/read_queue.h"
#include "sparse_arch/stores/ssd_files.h"
#include "sparse_arch/stores/start_fetch.h"

namespace sparch {
namespace {

// This key sorts after every row's key, and is written last to mark the database complete.
constexpr std::string_view kVersionKey = "version";
constexpr size_t kReaders = 16;
// The fewest keys that are worth waking a reader for, and the most that it reads in one turn.
constexpr size_t kMinKeysPerStep = 4;
constexpr size_t kMaxKeysPerStep = 32;
// The calling thread reads this many keys, in about a millisecond, between checkpoints.
constexpr size_t kKeysPerSlice = 128;
// Up to this many keys are not worth sharing among cores.
constexpr size_t kMaxUnsharedKeys = 1024;

// A key is "i" or "r" and then the number, big-endian and biased so that keys sort numerically.
class Key {
 public:
  explicit Key(StoreKey key) : bytes_{key.is_row ? 'r' : 'i'} {
    const uint64_t number = static_cast<uint64_t>(key.value) ^ (uint64_t{1} << 63);
    for (int i = 1; i <= 8; ++i) bytes_[i] = static_cast<char>(number >> (64 - 8 * i));
  }

  rocksdb::Slice slice() const { return {bytes_.data(), bytes_.size()}; }

 private:
  std::array<char, 9> bytes_;
};

// Without a logger, RocksDB would write a log file into the model folder.
class NoLog final : public rocksdb::Logger {
 public:
  using rocksdb::Logger::Logv;
  void Logv(const char* /*format*/, va_list /*arguments*/) override {}
};

rocksdb::Options MakeOptions() {
  rocksdb::BlockBasedTableOptions table;
  // RowCache replaces the block cache. The index stays in RAM, so that a row costs one read.
  table.no_block_cache = true;
  table.index_block_restart_interval = 8;
  table.checksum = rocksdb::kXXH3;
  table.format_version = 5;
  rocksdb::Options options;
  options.table_factory.reset(rocksdb::NewBlockBasedTableFactory(table));
  options.compression = rocksdb::kNoCompression;
  options.disable_auto_compactions = true;
  options.max_open_files = -1;
  options.max_file_opening_threads = 2;
  options.stats_dump_period_sec = options.stats_persist_period_sec = 0;
  options.allow_fallocate = false;
  options.db_host_id = "";
  options.info_log = std::make_shared<NoLog>();
  return options;
}

absl::Status Check(const rocksdb::Status& status, const std::string& path) {
  if (status.ok()) return absl::OkStatus();
  // Other errors, such as having too many open files, say nothing about the data.
  const bool damaged = status.IsCorruption() || status.IsPathNotFound() || status.IsNotFound();
  return {damaged ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
          Escape(Cat(path, ": ", status.ToString()))};
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenToRead(const std::string& path,
                                                        rocksdb::Options options = MakeOptions()) {
  options.env = SsdEnv();
  rocksdb::DB* opened = nullptr;
  std::vector<rocksdb::ColumnFamilyHandle*> handles;
  // The overload without column families would start a timer thread.
  const rocksdb::Status status = rocksdb::DB::OpenForReadOnly(
      options, path, {{rocksdb::kDefaultColumnFamilyName, options}}, &handles, &opened);
  if (!status.ok()) return Check(status, path);
  delete handles[0];
  return std::unique_ptr<rocksdb::DB>(opened);
}

absl::StatusOr<std::string> ReadVersion(rocksdb::DB& db) {
  std::string version;
  const rocksdb::Status status = db.Get({}, kVersionKey, &version);
  if (status.ok()) return version;
  if (!status.IsNotFound()) return Check(status, db.GetName());
  return absl::DataLossError(
      Cat(Escape(db.GetName()), " is incomplete; its import or its copy did not finish"));
}

// RocksDB silently skips zeroed parts of its list of files, and would then lack those files' ids.
absl::Status CheckFileList(rocksdb::DB& db) {
  std::vector<std::string> names;
  if (auto status = Check(SsdEnv()->GetChildren(db.GetName(), &names), db.GetName()); !status.ok())
    return status;
  std::vector<rocksdb::LiveFileMetaData> listed;
  db.GetLiveFilesMetaData(&listed);
  for (const rocksdb::LiveFileMetaData& file : listed) std::erase(names, file.relative_filename);
  const auto unlisted =
      std::ranges::find_if(names, [](const std::string& name) { return name.ends_with(".sst"); });
  if (unlisted == names.end()) return absl::OkStatus();
  return absl::DataLossError(
      Cat(Escape(db.GetName()), ": its MANIFEST does not list ", Escape(*unlisted)));
}

absl::Status VerifyDatabase(const std::string& path) {
  rocksdb::Options options = MakeOptions();
  // With these, only a few files' indexes are in RAM at once.
  options.max_open_files = 20;
  options.skip_stats_update_on_db_open = true;
  options.max_file_opening_threads = 1;
  const absl::StatusOr<std::unique_ptr<rocksdb::DB>> db = OpenToRead(path, options);
  if (!db.ok()) return db.status();
  if (auto status = ReadVersion(**db).status(); !status.ok()) return status;
  if (auto status = CheckFileList(**db); !status.ok()) return status;
  rocksdb::ReadOptions reading;
  reading.readahead_size = size_t{2} << 20;
  return Check((*db)->VerifyChecksum(reading), path);
}

// All tables share these threads.
struct Readers {
  static const Readers& Get() {
    static const Readers readers;
    return readers;
  }

  const size_t cores = UsableCores();
  ReadQueue* const online = new ReadQueue(kReaders, /*niceness=*/0);
  // A low priority does not keep threads from using up a CPU quota, so these are fewer.
  ReadQueue* const batch = new ReadQueue(std::min(kReaders, 4 * cores), /*niceness=*/19);
};

class SsdStore final : public RowStore {
 public:
  SsdStore(std::unique_ptr<rocksdb::DB> db, size_t row_bytes)
      : db_(std::move(db)), row_bytes_(row_bytes) {}

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    StartOrFinish(done, [&] { return Start(fetch, context, done); });
  }

 private:
  // Reading from the page cache is CPU work, so the calling thread does it, and its scheduler
  // decides who goes first. Waking another thread also costs as much as twenty such reads.
  absl::Status Start(const RowFetch& fetch, const Context& context, Done& done) const {
    const size_t count = fetch.keys.size();
    for (size_t next = 0; true;) {
      const size_t end = std::min(count, next + kKeysPerSlice);
      next += ReadCached(fetch.Part(next, end));
      if (next == count) return absl::OkStatus();
      if (next < end) return ReadLater(fetch.Part(next, count), context, kReaders, done);
      if (count - next > kMaxUnsharedKeys && MayShareCores(context))
        return ReadLater(fetch.Part(next, count), context, readers_.cores, done);
      if (auto status = context.Checkpoint(); !status.ok()) return status;
    }
  }

  // One online fetch at a time may use all cores.
  bool MayShareCores(const Context& context) const {
    return readers_.cores > 1 && !UsesBatchThreads(context) && readers_.online->idle();
  }

  // Returns the number of keys before the first that cannot be read without waiting.
  size_t ReadCached(const RowFetch& fetch) const {
    const ReadScope scope({.may_block = false});
    size_t count = 0;
    while (count < fetch.keys.size() && ReadOne(fetch, count).ok()) ++count;
    return count;
  }

  absl::Status ReadLater(const RowFetch& fetch, const Context& context, size_t threads,
                         Done& done) const {
    const size_t count = fetch.keys.size();
    const size_t keys = std::clamp((count - 1) / kReaders + 1, kMinKeysPerStep, kMaxKeysPerStep);
    const auto read = [=, this, &context](size_t step) {
      absl::Status status;
      for (size_t i = step * keys; i < std::min(count, (step + 1) * keys) && status.ok(); ++i) {
        status = context.Check();
        if (status.ok()) status = ReadOne(fetch, i);
      }
      return status;
    };
    ReadQueue* queue = UsesBatchThreads(context) ? readers_.batch : readers_.online;
    return queue->Add({(count - 1) / keys + 1, std::min(threads, kReaders), read}, done);
  }

  absl::Status ReadOne(const RowFetch& fetch, size_t i) const {
    const bool by_id = fetch.found != nullptr;
    rocksdb::PinnableSlice row;
    const rocksdb::Status status =
        db_->Get({}, db_->DefaultColumnFamily(), Key({!by_id, fetch.keys[i]}).slice(), &row);
    if (by_id) fetch.found[fetch.Slot(i)] = status.ok();
    if (status.IsNotFound() && by_id) return absl::OkStatus();
    if (!status.ok() && !status.IsNotFound()) return Check(status, db_->GetName());
    if (!status.ok() || row.size() != row_bytes_) {
      return absl::DataLossError(Cat(Escape(db_->GetName()), " has no row ", fetch.keys[i], " of ",
                                     row_bytes_, " bytes; import the table again"));
    }
    fetch.part.Copy(reinterpret_cast<const std::byte*>(row.data()), fetch.Out(i));
    return absl::OkStatus();
  }

  const std::unique_ptr<rocksdb::DB> db_;
  const size_t row_bytes_;
  const Readers& readers_ = Readers::Get();
};

// Writes sorted SST files and ingests them, so nothing is ever compacted.
class SsdWriter final : public StoreWriter {
 public:
  SsdWriter(std::unique_ptr<rocksdb::DB> db, const v1::StoreConfig& config)
      : db_(std::move(db)),
        version_(config.version()),
        // Servers keep the files open if they can, so this limits their number.
        file_bytes_(std::max<uint64_t>(32 << 20, config.rows() * config.row_bytes() / 256)) {}

  absl::StatusOr<bool> Has(std::span<const StoreKey> keys) override {
    return Has(Key(keys.back()).slice());
  }

  absl::Status Write(std::span<const StoreKey> keys, std::span<const std::byte> rows) override {
    const size_t size = rows.size() / keys.size();
    for (size_t i = 0; i < keys.size(); ++i) {
      const rocksdb::Slice row(reinterpret_cast<const char*>(&rows[i * size]), size);
      if (auto status = Put(Key(keys[i]).slice(), row); !status.ok()) return status;
    }
    return file_->FileSize() >= file_bytes_ ? Ingest() : absl::OkStatus();
  }

  absl::Status Finish() override {
    const absl::StatusOr<bool> finished = Has(kVersionKey);
    absl::Status status = finished.status();
    if (status.ok() && !*finished) status = Put(kVersionKey, version_);
    if (status.ok() && file_) status = Ingest();
    return status.ok() ? Check(db_->Close(), path_) : status;
  }

 private:
  absl::StatusOr<bool> Has(const rocksdb::Slice& key) const {
    std::string value;
    const rocksdb::Status status = db_->Get({}, key, &value);
    if (!status.ok() && !status.IsNotFound()) return Check(status, path_);
    return status.ok();
  }

  absl::Status Put(const rocksdb::Slice& key, const rocksdb::Slice& value) {
    rocksdb::Status status;
    if (!file_) status = file_.emplace(rocksdb::EnvOptions(), MakeOptions()).Open(next_path_);
    return Check(status.ok() ? file_->Put(key, value) : status, path_);
  }

  absl::Status Ingest() {
    rocksdb::Status status = file_->Finish();
    file_.reset();
    rocksdb::IngestExternalFileOptions options;
    options.move_files = true;
    options.write_global_seqno = false;
    if (status.ok()) status = db_->IngestExternalFile({next_path_}, options);
    return Check(status, path_);
  }

  const std::unique_ptr<rocksdb::DB> db_;
  const std::string path_ = db_->GetName();
  const std::string next_path_ = path_ + "/next";
  const std::string version_;
  const uint64_t file_bytes_;
  std::optional<rocksdb::SstFileWriter> file_;
};

}  // namespace

absl::StatusOr<std::shared_ptr<RowStore>> OpenSsdStore(const std::string& path,
                                                       const v1::StoreConfig& config) {
  absl::StatusOr<std::unique_ptr<rocksdb::DB>> db = OpenToRead(path);
  if (!db.ok()) return db.status();
  const absl::StatusOr<std::string> version = ReadVersion(**db);
  if (!version.ok()) return version.status();
  if (*version != config.version())
    return absl::DataLossError(Cat(Escape(path), " does not hold the table that the config names"));
  return std::make_shared<SsdStore>(*std::move(db), config.row_bytes());
}

absl::Status VerifySsdStore(const std::string& path,
                            const std::function<absl::Status(size_t bytes)>& on_read) {
  absl::Status stopped;
  const ReadScope scope({.may_read = [&](size_t bytes) {
    if (on_read) stopped.Update(on_read(bytes));
    return stopped.ok();
  }});
  const absl::Status status = CatchOutOfMemory([&] { return VerifyDatabase(path); });
  return stopped.ok() ? status : stopped;
}

absl::StatusOr<uint64_t> MeasureSsdIndex(const std::string& path) {
  const absl::StatusOr<std::unique_ptr<rocksdb::DB>> db = OpenToRead(path);
  if (!db.ok()) return db.status();
  uint64_t bytes = 0;
  (*db)->GetIntProperty(rocksdb::DB::Properties::kEstimateTableReadersMem, &bytes);
  return bytes;
}

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeSsdWriter(const std::string& path,
                                                           const v1::StoreConfig& config) {
  rocksdb::Options options = MakeOptions();
  options.create_if_missing = true;
  rocksdb::DB* opened = nullptr;
  if (auto status = Check(rocksdb::DB::Open(options, path, &opened), path); !status.ok())
    return status;
  std::unique_ptr<rocksdb::DB> db(opened);
  // A writer that was killed may have left this as a hard link to a file that is in use.
  options.env->DeleteFile(path + "/next").PermitUncheckedError();
  return std::make_unique<SsdWriter>(std::move(db), config);
}

}  // namespace sparch
