// A table in a RocksDB database that is written once. With ssd_files.h, this is all that sparch
// knows of RocksDB.
#pragma once

#include <memory>
#include <string>

#include "sparch/v1/model_config.pb.h"
#include "sparse_arch/stores/store_writer.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Read-only, so any number of processes may open `path`. Reads that wait for the disk run on other
// threads.
absl::StatusOr<std::shared_ptr<RowStore>> OpenSsdStore(const std::string& path,
                                                       const v1::StoreConfig& config);

// Reads and checks every block.
absl::Status VerifySsdStore(const std::string& path);

// The RAM that the open database takes.
absl::StatusOr<uint64_t> MeasureSsdIndex(const std::string& path);

absl::StatusOr<std::unique_ptr<StoreWriter>> MakeSsdWriter(const std::string& path,
                                                           const v1::StoreConfig& config);

}  // namespace sparch
