#include "tools/model/record_file.h"

#include <filesystem>
#include <vector>

#include "base/status.h"
#include "sparse_arch/catalog/record.h"
#include "sparse_arch/files/safetensors.h"

namespace sparch::tools {
namespace {

// Writes the bare records to a new file, and returns their number.
absl::StatusOr<int64_t> Spool(const std::string& path, const RecordStream& records) {
  constexpr size_t kBufferWords = size_t{1} << 18;
  absl::StatusOr<File> file = File::Create(path);
  if (!file.ok()) return file.status();
  std::vector<uint32_t> buffer;
  absl::Status written;
  const auto flush = [&] {
    if (written.ok()) written = file->Append(std::as_bytes(std::span(buffer)));
    buffer.clear();
  };
  int64_t count = 0;
  absl::Status status = records([&](std::span<const uint32_t> record) {
    ++count;
    buffer.insert(buffer.end(), record.begin(), record.end());
    if (buffer.size() >= kBufferWords) flush();
  });
  flush();
  status.Update(written);
  if (!status.ok()) return status;
  return count;
}

}  // namespace

absl::Status WriteRecords(const std::string& folder, const RecordStream& records,
                          v1::CatalogConfig& config) {
  // A tensor's size comes before its data, and is not known until the last record.
  const std::string path = Cat(folder, "/.records");
  const absl::StatusOr<int64_t> count = Spool(path, records);
  const absl::StatusOr<File> spool = count.ok() ? File::Open(path) : count.status();
  std::error_code ignored;
  std::filesystem::remove(path, ignored);
  if (!spool.ok()) return spool.status();
  if (*count == 0) return Invalid("the catalog would have no items, and it needs at least one");

  const TensorToWrite tensor{"records",
                             "I32",
                             {spool->size() / sizeof(uint32_t)},
                             [&](uint64_t first_word, std::span<std::byte> out) {
                               return spool->ReadAt(first_word * sizeof(uint32_t), out);
                             }};
  const auto checksums = WriteSafetensors(Cat(folder, "/", kCatalogFile), {&tensor, 1});
  if (!checksums.ok()) return checksums.status();
  config.set_items(*count);
  config.clear_records();
  config.mutable_records()->set_file(std::string(kCatalogFile));
  config.mutable_records()->set_tensor(tensor.name);
  config.mutable_records()->set_checksum(checksums->front());
  return absl::OkStatus();
}

absl::Status ReadRecords(const ModelFolder& folder, TakeRecord take) {
  TableReader reader(*folder.catalog);
  std::vector<uint32_t> words;  // This starts with the record that the last block ended in.
  int64_t count = 0;
  for (size_t b = 0; b < reader.blocks(); ++b) {
    const size_t kept = words.size();
    words.resize(kept + reader.block(b).rows);
    if (auto status = reader.Read(b, reinterpret_cast<std::byte*>(&words[kept])); !status.ok())
      return At(status, "catalog");
    std::span<const uint32_t> rest = words;
    while (const size_t size = RecordWords(*folder.schema.catalog, rest)) {
      take(rest.first(size));
      rest = rest.subspan(size);
      ++count;
    }
    words.erase(words.begin(), words.end() - std::ssize(rest));
  }
  if (auto status = reader.Finish(); !status.ok()) return At(status, "catalog");
  const int64_t items = folder.config.catalog().items();
  if (count == items && words.empty()) return absl::OkStatus();
  return Invalid("catalog: its records are not those of ", items, " items with its columns");
}

}  // namespace sparch::tools
