#include "server/native/protocol.h"

#include "base/status.h"
#include "server/native/request_decoder.h"
#include "server/native/wire_types.h"
#include "sparse_arch/plan/schema.h"

namespace sparch::server {
namespace {

class NativeCodec final : public Codec {
 public:
  explicit NativeCodec(const Limits& limits) : limits_(limits) {}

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
  absl::Status status = in.ReadAll(kPredictRequest, [&](uint32_t tag) {
    if (tag == Delimited(Message::kModelFieldNumber)) return in.ReadName(header.model);
    if (tag == Varint(Message::kVersionFieldNumber)) return in.ReadVarint(header.version);
    if (tag == Varint(Message::kPriorityFieldNumber)) return in.ReadVarint(priority);
    return in.Skip(tag);
  });
  if (!status.ok()) return status;
  if (!v1::Priority_IsValid(priority)) return Invalid("unknown priority ", priority);
  if (priority == v1::BATCH) header.priority = Priority::kBatch;
  return header;
}

}  // namespace

Protocol MakeNativeProtocol(const Limits& limits) {
  return {ParsePredictHeader, [limits] { return std::make_unique<NativeCodec>(limits); }};
}

}  // namespace sparch::server
