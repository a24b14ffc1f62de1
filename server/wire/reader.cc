#include "server/wire/reader.h"

#include <google/protobuf/wire_format_lite.h>

#include "base/status.h"
#include "sparch/limits.h"

namespace sparch::server {

bool WireReader::ReadSize(int& size) {
  if (++parts_ > kMaxRequestParts) {
    return Fail(Invalid("the request has more names, tensors and buffers than the limit of ",
                        kMaxRequestParts));
  }
  return in_.ReadVarintSizeAsInt(&size) && size <= in_.BytesUntilLimit();
}

bool WireReader::ReadBytes(Arena& arena, std::span<const std::byte>& bytes) {
  int size = 0;
  if (!ReadSize(size)) return false;
  const std::span<std::byte> copy = arena.Allocate<std::byte>(static_cast<size_t>(size));
  bytes = copy;
  return size == 0 || in_.ReadRaw(copy.data(), size);
}

bool WireReader::ReadName(Arena& arena, std::string_view& name) {
  std::span<const std::byte> bytes;
  if (!ReadBytes(arena, bytes)) return false;
  name = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  return true;
}

bool WireReader::ReadName(std::string& name) {
  int size = 0;
  if (!ReadSize(size)) return false;
  if (static_cast<size_t>(size) <= kMaxNameBytes) return in_.ReadString(&name, size);
  return Fail(Invalid("a name of ", size, " bytes is over the limit of ", kMaxNameBytes));
}

bool WireReader::Skip(uint32_t tag) {
  if (int size = 0; tag >= 8 && tag % 8 == 2) return ReadSize(size) && in_.Skip(size);
  return google::protobuf::internal::WireFormatLite::SkipField(&in_, tag);
}

absl::Status WireReader::Failure(std::string_view type) const {
  return failure_.ok() ? Invalid("the message is not a valid ", type) : failure_;
}

}  // namespace sparch::server
