#include "server/native/request_decoder.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>

#include "base/status.h"
#include "server/native/wire_types.h"

namespace sparch::server {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

constexpr uint32_t Varint(int field) { return static_cast<uint32_t>(field) << 3; }
constexpr uint32_t Delimited(int field) { return Varint(field) | 2; }

// The size of a delimited field, which must fit in what is left of its message.
bool ReadSize(CodedInputStream& in, int& size) {
  return in.ReadVarintSizeAsInt(&size) && size <= in.BytesUntilLimit();
}

// Calls `step` until the next `size` bytes are used up.
template <typename Step>
bool ReadWithin(CodedInputStream& in, int size, const Step& step) {
  const CodedInputStream::Limit outer = in.PushLimit(size);
  while (in.BytesUntilLimit() > 0) {
    if (!step()) return false;
  }
  in.PopLimit(outer);
  return true;
}

template <typename Step>
bool ReadDelimited(CodedInputStream& in, const Step& step) {
  int size = 0;
  return ReadSize(in, size) && ReadWithin(in, size, step);
}

}  // namespace

absl::Status RequestDecoder::Decode(google::protobuf::io::ZeroCopyInputStream& stream, size_t size,
                                    const Limits& limits) {
  Clear();
  limits_ = limits;
  Input in(&stream);
  const auto field = [&] { return ReadRequestField(in, in.ReadTag()); };
  if (size >= INT_MAX || !ReadWithin(in, static_cast<int>(size), field)) {
    return failure_.ok() ? Invalid("the message is not a valid sparch.v1.PredictRequest")
                         : failure_;
  }
  request_.candidates = candidates_;
  request_.request_features = request_features_;
  request_.candidate_features = candidate_features_;
  request_.outputs = outputs_;
  request_.groups = groups_;
  return absl::OkStatus();
}

void RequestDecoder::Clear() {
  arena_.Reset();
  failure_ = absl::OkStatus();
  parts_ = 0;
  model_ = {};
  version_ = 0;
  request_ = {};
  candidates_.clear();
  request_features_.clear();
  candidate_features_.clear();
  outputs_.clear();
  groups_.clear();
  keys_.clear();
}

bool RequestDecoder::ReadRequestField(Input& in, uint32_t tag) {
  using Message = v1::PredictRequest;
  switch (tag) {
    case Delimited(Message::kModelFieldNumber):
      return ReadName(in, model_);
    case Varint(Message::kVersionFieldNumber):
      return WireFormatLite::ReadPrimitive<int64_t, WireFormatLite::TYPE_INT64>(&in, &version_);
    case Varint(Message::kCandidatesFieldNumber):
      return ReadCandidateCount(in);
    case Delimited(Message::kCandidatesFieldNumber):
      return ReadDelimited(in, [&] { return ReadCandidateCount(in); });
    case Delimited(Message::kRequestFeaturesFieldNumber):
      return ReadTensor(in, request_features_);
    case Delimited(Message::kCandidateFeaturesFieldNumber):
      return ReadTensor(in, candidate_features_);
    case Delimited(Message::kOutputsFieldNumber):
      return ReadName(in, outputs_.emplace_back());
    case Delimited(Message::kGroupsFieldNumber):
      return ReadGroup(in);
    case Varint(Message::kOutputTypeFieldNumber):
      return ReadType(in, "output_type", DataType::kFp32, request_.output_type);
    default:
      return WireFormatLite::SkipField(&in, tag);
  }
}

bool RequestDecoder::ReadTensorField(Input& in, uint32_t tag, KeyedJagged& tensor) {
  using Message = v1::KeyedJaggedTensor;
  switch (tag) {
    case Delimited(Message::kKeysFieldNumber):
      return ReadName(in, keys_.emplace_back());
    case Delimited(Message::kLengthsFieldNumber):
      return ReadBytes(in, tensor.lengths);
    case Delimited(Message::kValuesFieldNumber):
      return ReadBytes(in, tensor.values);
    case Delimited(Message::kWeightsFieldNumber):
      return ReadBytes(in, tensor.weights);
    case Varint(Message::kLengthsTypeFieldNumber):
      return ReadType(in, "lengths_type", DataType::kInt32, tensor.lengths_type);
    case Varint(Message::kValuesTypeFieldNumber):
      return ReadType(in, "values_type", DataType::kInt64, tensor.values_type);
    default:
      return WireFormatLite::SkipField(&in, tag);
  }
}

bool RequestDecoder::ReadGroupField(Input& in, uint32_t tag, GroupSpec& group) {
  switch (tag) {
    case Delimited(v1::Group::kNameFieldNumber):
      return ReadName(in, group.name);
    case Delimited(v1::Group::kKeysFieldNumber):
      return ReadName(in, keys_.emplace_back());
    default:
      return WireFormatLite::SkipField(&in, tag);
  }
}

bool RequestDecoder::ReadTensor(Input& in, std::vector<KeyedJagged>& tensors) {
  KeyedJagged& tensor = tensors.emplace_back();
  const auto field = [&] { return ReadTensorField(in, in.ReadTag(), tensor); };
  if (!CountPart() || !ReadDelimited(in, field)) return false;
  tensor.keys = TakeKeys();
  return true;
}

bool RequestDecoder::ReadGroup(Input& in) {
  GroupSpec& group = groups_.emplace_back();
  const auto field = [&] { return ReadGroupField(in, in.ReadTag(), group); };
  if (!CountPart() || !ReadDelimited(in, field)) return false;
  group.keys = TakeKeys();
  return true;
}

bool RequestDecoder::ReadCandidateCount(Input& in) {
  if (std::cmp_equal(candidates_.size(), limits_.max_candidates)) {
    failure_ =
        Invalid("there are more ranking requests than the limit of ", limits_.max_candidates);
    return false;
  }
  return WireFormatLite::ReadPrimitive<int32_t, WireFormatLite::TYPE_INT32>(
      &in, &candidates_.emplace_back());
}

bool RequestDecoder::ReadBytes(Input& in, std::span<const std::byte>& bytes) {
  int size = 0;
  if (!CountPart() || !ReadSize(in, size)) return false;
  const std::span<std::byte> copy = arena_.Allocate<std::byte>(static_cast<size_t>(size));
  bytes = copy;
  return size == 0 || in.ReadRaw(copy.data(), size);
}

bool RequestDecoder::ReadName(Input& in, std::string_view& name) {
  std::span<const std::byte> bytes;
  if (!ReadBytes(in, bytes)) return false;
  name = {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  return true;
}

bool RequestDecoder::ReadType(Input& in, std::string_view field, DataType fallback,
                              DataType& type) {
  int value = 0;
  if (!WireFormatLite::ReadPrimitive<int, WireFormatLite::TYPE_ENUM>(&in, &value)) return false;
  if (!v1::DataType_IsValid(value)) {
    failure_ = Invalid(keys_.empty() ? "" : Cat("feature ", Quote(keys_[0]), ": "), "unknown ",
                       field, " ", value);
    return false;
  }
  type = value == v1::TYPE_UNSPECIFIED ? fallback : FromProto(static_cast<v1::DataType>(value));
  return true;
}

bool RequestDecoder::CountPart() {
  if (++parts_ <= kMaxRequestParts) return true;
  failure_ = Invalid("the request has more names, tensors and buffers than the limit of ",
                     kMaxRequestParts);
  return false;
}

std::span<const std::string_view> RequestDecoder::TakeKeys() {
  const std::span<std::string_view> keys = arena_.Allocate<std::string_view>(keys_.size());
  std::ranges::uninitialized_copy(keys_, keys);
  keys_.clear();
  return keys;
}

}  // namespace sparch::server
