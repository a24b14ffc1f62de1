#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "sparse_arch/limits.h"
#include "sparse_arch/memory/arena.h"
#include "sparse_arch/request.h"

namespace google::protobuf::io {
class CodedInputStream;
class ZeroCopyInputStream;
}  // namespace google::protobuf::io

namespace sparch::server {

// The most names, tensors, buffers and groups, together, in one message.
inline constexpr size_t kMaxRequestParts = 200'000;

// Reads a PredictRequest off the wire into an engine Request, copying each tensor once, into
// aligned memory that it reuses.
//
// The generated parser is not used because it cannot be bounded: two bytes on the wire make it
// allocate a whole submessage. Not thread-safe.
class RequestDecoder {
 public:
  // `size` is the number of bytes in `stream`. What the accessors return lasts until Clear.
  absl::Status Decode(google::protobuf::io::ZeroCopyInputStream& stream, size_t size,
                      const Limits& limits);
  void Clear();

  std::string_view model() const { return model_; }
  int64_t version() const { return version_; }
  const Request& request() const { return request_; }

 private:
  using Input = google::protobuf::io::CodedInputStream;

  // These return false on any failure, and set `failure_` unless the bytes are just malformed.
  bool ReadRequestField(Input& in, uint32_t tag);
  bool ReadTensorField(Input& in, uint32_t tag, KeyedJagged& tensor);
  bool ReadGroupField(Input& in, uint32_t tag, GroupSpec& group);
  bool ReadTensor(Input& in, std::vector<KeyedJagged>& tensors);
  bool ReadGroup(Input& in);
  bool ReadCandidateCount(Input& in);
  bool ReadBytes(Input& in, std::span<const std::byte>& bytes);
  bool ReadName(Input& in, std::string_view& name);
  bool ReadType(Input& in, std::string_view field, DataType fallback, DataType& type);
  bool CountPart();
  // Moves `keys_` into the arena.
  std::span<const std::string_view> TakeKeys();

  Arena arena_;
  Limits limits_;
  absl::Status failure_;
  size_t parts_ = 0;

  std::string_view model_;
  int64_t version_ = 0;
  Request request_;
  std::vector<int32_t> candidates_;
  std::vector<KeyedJagged> request_features_;
  std::vector<KeyedJagged> candidate_features_;
  std::vector<std::string_view> outputs_;
  std::vector<GroupSpec> groups_;
  std::vector<std::string_view> keys_;  // of the tensor or group being read
};

}  // namespace sparch::server
