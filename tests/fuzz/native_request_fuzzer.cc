#include "server/native/protocol.h"
#include "sparch/v1/inference.pb.h"
#include "tests/fuzz/serve_message.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kProtocol = sparch::server::MakeNativeProtocol(sparch::test::kFuzzLimits);
  sparch::test::ServeMessage<sparch::v1::PredictResponse>(kProtocol, data, size);
  return 0;
}
