#include "server/native/protocol.h"

#include "base/status.h"
#include "server/native/request_decoder.h"
#include "server/native/wire_types.h"
#include "sparse_arch/plan/schema.h"

namespace sparch::server {
namespace {

class NativeCodec final : public Codec {
 public:
  NativeCodec(const Limits& limits, OutputAllocator* scratch)
      : limits_(limits), decoder_(scratch) {}

  absl::StatusOr<const Request*> Decode(const WireInput& input, const Schema& /*schema*/) override {
    if (auto status = decoder_.Decode(input, limits_); !status.ok()) return status;
    return &decoder_.request();
  }

  absl::Status Encode(const ServedModel& model, Result& result, Reply& reply) override {
    v1::PredictResponse response;
    response.set_model(model.name);
    response.set_version(model.version);
    response.set_fingerprint(model.engine->schema().fingerprint);
    if (result.sequence) response.set_sequence(*result.sequence);
    response.AppendToString(&reply.head());

    v1::Tensor description;
    std::string head;
    for (const Tensor& output : result.outputs) {
      description.Clear();
      description.set_name(output.name.data(), output.name.size());
      description.set_type(ToProto(output.type));
      AddShape(output, description);
      description.SerializeToString(&head);
      AppendFieldStart(v1::Tensor::kDataFieldNumber, output.data.size(), head);
      AppendFieldStart(v1::PredictResponse::kOutputsFieldNumber, head.size() + output.data.size(),
                       reply.head());
      reply.head() += head;
      reply.AppendData(output.data);
    }
    return absl::OkStatus();
  }

  void Clear() override { decoder_.Clear(); }

 private:
  const Limits limits_;
  RequestDecoder decoder_;
};

absl::StatusOr<RequestHeader> ParsePredictHeader(const WireInput& input) {
  using Message = v1::PredictRequest;
  WireReader in(input);
  RequestHeader header;
  int priority = v1::ONLINE;
  constexpr size_t kMaxCountsRead = 4096;
  size_t counts = 0;
  size_t candidates = 0;
  const auto add_candidates = [&] {
    uint32_t count = 0;
    if (!in.ReadVarint(count)) return false;
    candidates += count;
    return true;
  };
  absl::Status status = in.ReadAll(kPredictRequest, [&](uint32_t tag) {
    if (tag == Delimited(Message::kModelFieldNumber)) return in.ReadName(header.model);
    if (tag == Varint(Message::kVersionFieldNumber)) return in.ReadVarint(header.version);
    if (tag == Varint(Message::kPriorityFieldNumber)) return in.ReadVarint(priority);
    if (tag == Delimited(Message::kCandidatesFieldNumber)) {
      // A huge list is left to the decoder, which refuses it at the limit.
      return in.ReadPacked(
          [&] { return ++counts > kMaxCountsRead ? in.SkipRest() : add_candidates(); });
    }
    if (tag == Delimited(Message::kOutputsFieldNumber) ||
        tag == Delimited(Message::kGroupsFieldNumber))
      return in.MixInto(header.shape);
    return in.Skip(tag);
  });
  if (!status.ok()) return status;
  if (!v1::Priority_IsValid(priority)) return Invalid("unknown priority ", priority);
  if (priority == v1::BATCH) header.priority = Priority::kBatch;
  header.shape += SizeClassOf(candidates);
  return header;
}

}  // namespace

Protocol MakeNativeProtocol(const Limits& limits, OutputAllocator* scratch) {
  return {ParsePredictHeader, [=] { return std::make_unique<NativeCodec>(limits, scratch); }};
}

}  // namespace sparch::server
