// call TARGET MODEL FEATURE ID...: has a server pool one candidate's bag, and prints the result.
#include <iostream>
#include <string>
#include <vector>

#include "sparch/client.h"
#include "sparch/request_builder.h"
#include "sparch/tensors.h"

int main(int argc, char** argv) {
  if (argc < 4) return std::cerr << "usage: call TARGET MODEL FEATURE ID...\n", 2;
  std::vector<int64_t> ids;
  for (int i = 4; i < argc; ++i) ids.push_back(std::stoll(argv[i]));
  auto request = sparch::client::RequestBuilder().AddCandidate().Set(argv[3], ids).Build(argv[2]);
  if (!request.ok()) return std::cerr << request.status() << '\n', 1;
  request->add_outputs(argv[3]);

  const auto reply = sparch::client::Client(argv[1]).Predict(*request);
  if (!reply.ok()) return std::cerr << reply.status() << '\n', 1;
  const auto values = sparch::client::Floats(reply->outputs(0));
  for (const float value : values.value()) std::cout << value << '\n';
  return 0;
}
