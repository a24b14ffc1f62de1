#include "sparse_arch/files/table_file.h"

#include <array>
#include <cstring>

#include "base/status.h"

namespace sparch {

absl::Status TableFile::ReadRows(int64_t first_row, std::span<std::byte> out) const {
  const size_t stride = info_.stride;
  const auto first = static_cast<uint64_t>(first_row);
  if (auto status = file_->ReadAt(offset_ + first * stride, out); !status.ok()) return status;
  if (!HasScale(info_.format)) return absl::OkStatus();

  const auto finite = [](uint16_t half) { return (half & 0x7C00) != 0x7C00; };
  for (size_t at = 0; at < out.size(); at += stride) {
    std::array<uint16_t, 2> header{};
    std::memcpy(header.data(), &out[at], sizeof(header));
    if (!finite(header[0]) || !finite(header[1])) {
      return Invalid(file_->path(), ": row ", first + at / stride, " has a non-finite ",
                     finite(header[0]) ? "bias" : "scale",
                     " (a row starts with an fp16 scale and an fp16 bias)");
    }
  }
  return absl::OkStatus();
}

}  // namespace sparch
