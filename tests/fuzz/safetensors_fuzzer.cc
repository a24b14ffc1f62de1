#include "sparse_arch/files/safetensors.h"
#include "tests/support/temp_dir.h"

// A header that is accepted names only bytes that the file has.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const sparch::test::TempDir kDir;
  const std::string path = kDir.path() + "/file";
  std::filesystem::remove(path);
  sparch::test::Overwrite(path, {data, data + size});
  const auto index = sparch::ReadTensorIndex(sparch::File::Open(path).value());
  for (const auto& [name, tensor] : index.value_or(sparch::TensorIndex())) {
    if (tensor.offset > size || tensor.bytes > size - tensor.offset) std::abort();
  }
  return 0;
}
