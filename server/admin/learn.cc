#include "server/admin/learn.h"

#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include "base/status.h"
#include "server/models/follower.h"
#include "server/native/protocol.h"

namespace sparch::server {

absl::Status Learn(const Registry& registry, const v1::LearnRequest& request,
                   const Context& context, v1::LearnResponse& response) {
  using Stream = google::protobuf::io::ArrayInputStream;
  const std::string& bytes = request.request();
  const std::unique_ptr<Protocol> protocol = MakeNativeProtocol(*context.limits);
  Stream header_stream(bytes.data(), static_cast<int>(bytes.size()));
  const absl::StatusOr<RequestHeader> header = protocol->ParseHeader({header_stream, bytes.size()});
  if (!header.ok()) return header.status();
  const absl::StatusOr<ModelHandle> found = registry.Find(header->model, header->version);
  if (!found.ok()) return found.status();
  const ServedModel& model = **found;
  if (model.follower == nullptr)
    return Invalid("model ", Quote(model.name), " has no mutable table");

  const std::unique_ptr<Codec> codec = protocol->NewCodec();
  Stream body_stream(bytes.data(), static_cast<int>(bytes.size()));
  const absl::StatusOr<const Request*> decoded =
      codec->Decode({body_stream, bytes.size()}, model.engine->schema());
  if (!decoded.ok()) return decoded.status();
  if (request.gradients().size() % sizeof(float) != 0)
    return Invalid("the gradients are not whole fp32 values");
  std::vector<float> gradients(request.gradients().size() / sizeof(float));
  std::ranges::copy(request.gradients(), reinterpret_cast<char*>(gradients.data()));
  Learner::Rates rates{request.learning_rate()};
  if (request.has_epsilon()) rates.epsilon = request.epsilon();

  const absl::StatusOr<Learner::Step> step =
      model.follower->Learn(**decoded, gradients, rates, context);
  if (!step.ok()) return step.status();
  response.set_version(model.version);
  response.set_sequence(step->sequence);
  response.set_rows(static_cast<int64_t>(step->rows));
  return absl::OkStatus();
}

}  // namespace sparch::server
