#include "sparse_arch/stores/ssd_store.h"

#include <rocksdb/db.h>
#include <rocksdb/sst_file_writer.h>
#include <rocksdb/table.h>

#include <algorithm>
#include <array>

#include "base/status.h"
#include "base/work_queue.h"
#include "sparse_arch/stores/ssd_files.h"

namespace sparch {
namespace {

// This key sorts after every row's key, and is written last to mark the database complete.
constexpr std::string_view kVersionKey = "version";
// The number of reader threads, and the fewest keys that are worth waking one for.
constexpr size_t kReaders = 16;
constexpr size_t kKeysPerReader = 4;
constexpr size_t kKeysPerTask = 128;
// For a fetch of up to this many keys, the calling thread first tries the page cache.
constexpr size_t kMaxInlineKeys = 1024;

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
  return {status.IsCorruption() ? absl::StatusCode::kDataLoss : absl::StatusCode::kUnavailable,
          Escape(Cat(path, ": ", status.ToString()))};
}

absl::StatusOr<std::unique_ptr<rocksdb::DB>> OpenToRead(const std::string& path) {
  rocksdb::Options options = MakeOptions();
  options.env = SsdEnv();
  rocksdb::DB* opened = nullptr;
  absl::Status status = Check(rocksdb::DB::OpenForReadOnly(options, path, &opened), path);
  if (!status.ok()) return status;
  return std::unique_ptr<rocksdb::DB>(opened);
}

// All tables share these threads. They are never destroyed, as a `done` may free the last table.
WorkQueue& Readers() {
  static auto* readers = new WorkQueue(kReaders);
  return *readers;
}

class SsdStore final : public RowStore {
 public:
  SsdStore(std::unique_ptr<rocksdb::DB> db, size_t row_bytes)
      : db_(std::move(db)), row_bytes_(row_bytes) {}

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    // Waking another thread costs as much as twenty reads from the page cache.
    size_t first = 0;
    if (fetch.keys.size() <= kMaxInlineKeys) {
      const NonBlockingReads scope;
      while (first < fetch.keys.size() && ReadOne(fetch, first).ok()) ++first;
    }
    const size_t count = fetch.keys.size() - first;
    if (count == 0) return done(absl::OkStatus());
    const size_t shares = std::clamp<size_t>(count / kKeysPerReader, 1, kReaders);
    const auto pending =
        std::make_shared<PendingFetch>(shares, std::vector<absl::Status>(shares), std::move(done));
    for (size_t share = 0; share < shares; ++share)
      ReadLater(fetch.Part(first + count * share / shares, first + count * (share + 1) / shares),
                context, pending, share);
  }

 private:
  struct PendingFetch {
    std::atomic<size_t> left;
    std::vector<absl::Status> statuses;  // One for each share.
    Done done;
  };

  // Reads kKeysPerTask keys and then queues the rest again, so a large fetch delays no other.
  void ReadLater(const RowFetch& fetch, const Context& context,
                 const std::shared_ptr<PendingFetch>& pending, size_t share) {
    readers_.Add([=, this, &context] {
      absl::Status& status = pending->statuses[share] = context.Check();
      const size_t count = std::min(fetch.keys.size(), kKeysPerTask);
      for (size_t i = 0; i < count && status.ok(); ++i) status = ReadOne(fetch, i);
      if (status.ok() && count < fetch.keys.size())
        return ReadLater(fetch.Part(count, fetch.keys.size()), context, pending, share);
      if (--pending->left > 0) return;
      for (const absl::Status& outcome : pending->statuses) status.Update(outcome);
      pending->done(status);
    });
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
  WorkQueue& readers_ = Readers();
};

// Writes sorted SST files and ingests them, so nothing is ever compacted.
class SsdWriter final : public StoreWriter {
 public:
  SsdWriter(std::unique_ptr<rocksdb::DB> db, const v1::StoreConfig& config)
      : db_(std::move(db)),
        version_(config.version()),
        // Every server keeps every file open, so this limits their number.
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
  std::string version;
  const rocksdb::Status status = (*db)->Get({}, kVersionKey, &version);
  if (!status.ok() && !status.IsNotFound()) return Check(status, path);
  if (version != config.version()) {
    const char* problem = status.ok() ? " does not hold the table that the config names"
                                      : " is incomplete; its import did not finish";
    return absl::DataLossError(Cat(Escape(path), problem));
  }
  return std::make_shared<SsdStore>(*std::move(db), config.row_bytes());
}

absl::Status VerifySsdStore(const std::string& path) {
  const absl::StatusOr<std::unique_ptr<rocksdb::DB>> db = OpenToRead(path);
  return db.ok() ? Check((*db)->VerifyChecksum(), path) : db.status();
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
