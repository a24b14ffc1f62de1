#include "server/native/reply_encoder.h"

#include <google/protobuf/io/coded_stream.h>
#include <grpcpp/support/slice.h>

#include <array>
#include <vector>

#include "server/native/wire_types.h"

namespace sparch::server {
namespace {

// The tag and the size that stand before a delimited field's bytes.
void AppendFieldStart(int field, size_t size, std::string& out) {
  using google::protobuf::io::CodedOutputStream;
  std::array<uint8_t, 16> bytes{};
  uint8_t* end =
      CodedOutputStream::WriteTagToArray(static_cast<uint32_t>(field) << 3 | 2, bytes.data());
  end = CodedOutputStream::WriteVarint64ToArray(size, end);
  out.append(bytes.data(), end);
}

}  // namespace

grpc::ByteBuffer EncodeReply(const std::string& model, int64_t version,
                             const std::string& fingerprint, const Result& result) {
  v1::PredictResponse response;
  response.set_model(model);
  response.set_version(version);
  response.set_fingerprint(fingerprint);
  std::string pending = response.SerializeAsString();

  std::vector<grpc::Slice> slices;
  slices.reserve(2 * result.outputs.size() + 1);
  v1::Tensor description;
  std::string head;
  for (const Tensor& output : result.outputs) {
    description.Clear();
    description.set_name(output.name.data(), output.name.size());
    description.set_type(ToProto(output.type));
    description.add_shape(output.rows);
    if (output.rank == 3) description.add_shape(output.steps);
    if (output.rank >= 2) description.add_shape(output.columns);
    description.SerializeToString(&head);
    AppendFieldStart(v1::Tensor::kDataFieldNumber, output.data.size(), head);
    AppendFieldStart(v1::PredictResponse::kOutputsFieldNumber, head.size() + output.data.size(),
                     pending);
    pending += head;
    if (output.data.empty()) continue;
    slices.emplace_back(pending);
    pending.clear();
    slices.emplace_back(const_cast<std::byte*>(output.data.data()), output.data.size(), Lease::Drop,
                        Lease(result.lease).Detach());
  }
  if (!pending.empty()) slices.emplace_back(pending);
  return {slices.data(), slices.size()};
}

}  // namespace sparch::server
