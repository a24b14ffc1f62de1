#include "sparse_arch/plan/describe.h"
#include "sparse_arch/plan/schema.h"
#include "tests/fuzz/serve_message.h"
#include "tests/support/temp_dir.h"

// The input is a model.pbtxt, beside real tensors. A model that loads is also run.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace fs = std::filesystem;
  static const sparch::test::TempDir kDir;
  fs::copy(sparch::test::FuzzModelFolder() + "/tables.safetensors", kDir.path(),
           fs::copy_options::skip_existing);
  fs::remove(kDir.path() + "/model.pbtxt");
  sparch::test::Overwrite(kDir.path() + "/model.pbtxt", {data, data + size});
  const auto engine = sparch::Engine::Load(kDir.path(), {sparch::test::kFuzzLimits});
  if (!engine.ok()) return 0;
  const sparch::Schema& schema = (*engine)->schema();
  const auto hidden = std::ranges::count_if(schema.features, [&](const sparch::Feature& feature) {
    return feature.ids || (schema.catalog && feature.name == sparch::kTopKExclude);
  });
  if (sparch::Describe(schema).features_size() + hidden != std::ssize(schema.features))
    std::abort();
  (*engine)->FillItemCache();

  const std::array<int32_t, 2> lengths = {3, 0};
  const std::array<int32_t, 2> counts = {2, 0};
  const std::array<int64_t, 3> ids = {1, 2, 3};
  const std::array<float, 3> weights = {1, 1, 1};
  std::vector<std::string_view> names(schema.features.size());
  std::array<std::vector<sparch::KeyedJagged>, 2> sides;
  for (size_t f = 0; f < names.size(); ++f) {
    names[f] = schema.features[f].name;
    sides.at(schema.features[f].request_only ? 0 : 1)
        .push_back({{&names[f], 1},
                    std::as_bytes(std::span(lengths)),
                    std::as_bytes(std::span(ids)),
                    std::as_bytes(std::span(weights))});
  }
  static sparch::BufferPool outputs(4 << 20);
  sparch::Result result;
  const absl::Status status = (*engine)->Run({counts, sides[0], sides[1]}, outputs, result);
  if (!status.ok() && !absl::IsInvalidArgument(status)) std::abort();
  return 0;
}
