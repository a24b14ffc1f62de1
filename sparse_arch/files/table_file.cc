#include "sparse_arch/files/table_file.h"

#include <array>
#include <cstring>

#include "base/status.h"
#include "sparse_arch/memory/out_of_memory.h"

namespace sparch {

TableFile TableFile::Slice(Columns columns) const {
  TableFile slice = *this;
  slice.info_ = info_.Slice(columns);
  if (columns.begin > 0 || slice.info_.stride != info_.stride)
    slice.part_ = RowPart::Of(info_, columns);
  return slice;
}

absl::Status TableFile::ReadRows(int64_t first_row, std::span<std::byte> out) const {
  return Read(static_cast<uint64_t>(first_row), out, [](std::span<const std::byte> /*rows*/) {});
}

absl::Status TableFile::Read(uint64_t first_row, std::span<std::byte> out,
                             absl::FunctionRef<void(std::span<const std::byte>)> on_rows) const {
  const size_t count = out.size() / info_.stride;
  std::vector<std::byte> whole(part_ ? count * stored_stride_ : 0);
  const std::span<std::byte> stored = part_ ? whole : out;
  if (auto status = ReadStored(first_row, stored); !status.ok()) return status;
  on_rows(stored);
  for (size_t r = 0; part_ && r < count; ++r)
    part_->Copy(&whole[r * stored_stride_], &out[r * info_.stride]);
  return absl::OkStatus();
}

absl::Status TableFile::ReadStored(uint64_t first_row, std::span<std::byte> out) const {
  if (!has_rows()) return absl::FailedPreconditionError("its rows are only in its store");
  const size_t stride = stored_stride_;
  if (auto status = file_->ReadAt(offset_ + first_row * stride, out); !status.ok()) return status;
  if (!HasScale(info_.format)) return absl::OkStatus();

  const auto finite = [](uint16_t half) { return (half & 0x7C00) != 0x7C00; };
  for (size_t at = 0; at < out.size(); at += stride) {
    std::array<uint16_t, 2> header{};
    std::memcpy(header.data(), &out[at], sizeof(header));
    if (!finite(header[0]) || !finite(header[1])) {
      return Invalid(file_->path(), ": row ", first_row + at / stride, " has a non-finite ",
                     finite(header[0]) ? "bias" : "scale",
                     " (a row starts with an fp16 scale and an fp16 bias)");
    }
  }
  return absl::OkStatus();
}

TableReader::Block TableReader::block(size_t index) const {
  const size_t rows = BlockRows(file_.stored_stride_);
  return {index * rows, std::min(rows, static_cast<size_t>(file_.info_.rows) - index * rows)};
}

absl::Status TableReader::Read(size_t index, std::byte* out) {
  const Block part = block(index);
  const std::span bytes(out, part.rows * file_.info_.stride);
  // This may run on a helper thread, where an exception would end the process.
  return CatchOutOfMemory([&] {
    absl::Status status;
    if (file_.reading_.on_block) status = file_.reading_.on_block(bytes.size());
    if (!status.ok()) return status;
    return file_.Read(part.first_row, bytes,
                      [&](std::span<const std::byte> stored) { checksum_.Add(index, stored); });
  });
}

absl::Status TableReader::Finish() const {
  if (file_.checksum_.empty() || file_.checksum_ == checksum_.Finish()) return absl::OkStatus();
  return absl::DataLossError(Cat(
      file_.file_->path(), ": the checksum is ", checksum_.Finish(), ", not ",
      Quote(file_.checksum_), " as the config says; the file is damaged or from another export"));
}

absl::Status ReadWhole(const TableFile& file, std::byte* out) {
  TableReader reader(file);
  for (size_t b = 0; b < reader.blocks(); ++b) {
    absl::Status status = reader.Read(b, out + reader.block(b).first_row * file.info().stride);
    if (!status.ok()) return status;
  }
  return reader.Finish();
}

absl::StatusOr<std::string> ReadChecksum(const TableFile& file) {
  TableReader reader(file);
  std::vector<std::byte> rows;
  for (size_t b = 0; b < reader.blocks(); ++b) {
    rows.resize(reader.block(b).rows * file.info().stride);
    if (auto status = reader.Read(b, rows.data()); !status.ok()) return status;
  }
  if (auto status = reader.Finish(); !status.ok()) return status;
  return reader.checksum();
}

}  // namespace sparch
