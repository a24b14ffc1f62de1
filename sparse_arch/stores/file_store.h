#pragma once

#include <vector>

#include "sparse_arch/files/table_file.h"
#include "sparse_arch/memory/out_of_memory.h"
#include "sparse_arch/tables/row_store.h"

namespace sparch {

// Reads single rows from a table's file, by row number. It blocks, so it is for tools that need a
// few rows, not for serving.
class FileStore final : public RowStore {
 public:
  explicit FileStore(TableFile file) : file_(std::move(file)) {}

  void Fetch(const RowFetch& fetch, const Context& context, Done done) override {
    done(CatchOutOfMemory([&] {
      std::vector<std::byte> row(file_.info().stride);
      absl::Status status;
      for (size_t i = 0; i < fetch.keys.size() && status.ok(); ++i) {
        status = file_.ReadRows(fetch.keys[i], row);
        fetch.part.Copy(row.data(), fetch.Out(i));
        status.Update(context.Check());
      }
      return status;
    }));
  }

 private:
  const TableFile file_;
};

}  // namespace sparch
