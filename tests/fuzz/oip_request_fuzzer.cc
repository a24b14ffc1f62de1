#include <sys/mman.h>
#include <unistd.h>

#include <fstream>

#include "oip/open_inference.pb.h"
#include "server/oip/protocol.h"
#include "tests/fuzz/serve_message.h"

namespace sparch::test {
namespace {

// With one region, "r", of this process's own.
const server::SharedMemory& Regions() {
  static server::SharedMemory regions;
  const std::string key = "/sparch-fuzz-" + std::to_string(getpid());
  std::ofstream("/dev/shm" + key) << std::string(4096, '\0');
  if (!regions.Register({"r", key, 0, 4096}).ok()) std::abort();
  shm_unlink(key.c_str());
  return regions;
}

}  // namespace
}  // namespace sparch::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto kProtocol = sparch::server::MakeOipProtocol(1 << 16, &sparch::test::Regions());
  sparch::test::ServeMessage<inference::ModelInferResponse>(kProtocol, data, size);
  return 0;
}
