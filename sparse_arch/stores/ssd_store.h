// Stores a table in a RocksDB database that is written once. Only the ssd_* files use RocksDB.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/stores/store_writer.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Opens the database read-only, so any number of processes may share it. Reads that have to wait
// for the disk run on other threads.
absl::StatusOr<std::shared_ptr<RowStore>> OpenSsdStore(const std::string& path,
                                                       const v1::StoreConfig& config);

// Reads every block and verifies its checksum, one file at a time. Returns DATA_LOSS if the
// database is damaged or incomplete, and UNAVAILABLE if the system cannot read it. `on_read` is
// called before each read, and an error from it ends the check.
absl::Status VerifySsdStore(const std::string& path,
                            const std::function<absl::Status(size_t bytes)>& on_read = {});

// Returns the RAM that the open database takes.
absl::StatusOr<uint64_t> MeasureSsdIndex(const std::string& path);

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeSsdWriter(const std::string& path,
                                                           const v1::StoreConfig& config);

}  // namespace sparch
