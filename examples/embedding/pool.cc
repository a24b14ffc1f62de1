// pool FOLDER FEATURE ID...: pools one candidate's bag in this process, and prints the result.
#include <iostream>
#include <string>
#include <vector>

#include "sparch/engine.h"
#include "sparch/memory.h"

int main(int argc, char** argv) {
  if (argc < 3) return std::cerr << "usage: pool FOLDER FEATURE ID...\n", 2;
  const auto engine = sparch::LoadModel(argv[1]);
  if (!engine.ok()) return std::cerr << engine.status() << '\n', 1;

  // A request only points at the caller's memory, which is laid out as a KeyedJaggedTensor.
  const std::string_view feature = argv[2];
  std::vector<int64_t> ids;
  for (int i = 3; i < argc; ++i) ids.push_back(std::stoll(argv[i]));
  const std::vector lengths = {static_cast<int32_t>(ids.size())};
  const sparch::KeyedJagged bags{
      {&feature, 1}, std::as_bytes(std::span(lengths)), std::as_bytes(std::span(ids))};
  const std::vector<int32_t> candidates = {1};
  const sparch::Request request{
      .candidates = candidates, .candidate_features = {&bags, 1}, .outputs = bags.keys};

  // A program keeps these two for all of its requests.
  sparch::BufferPool buffers(size_t{1} << 30);
  sparch::Result result;
  if (const absl::Status status = (*engine)->Run(request, buffers, result); !status.ok())
    return std::cerr << status << '\n', 1;
  for (const float value : result.Find(feature)->As<float>()) std::cout << value << '\n';
  return 0;
}
