// An ONNX graph that is ready to run. This is all that sparch knows of ONNX Runtime.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "sparch/data_type.h"

namespace sparch {

// Thread-safe.
class Graph {
 public:
  // An input or an output, as the graph declares it.
  struct Port {
    std::string name;
    std::optional<DataType> type;  // none if it is not a tensor of a type that sparch has
    std::vector<int64_t> shape;    // -1 is any size; empty if it is not declared
  };

  struct Value {
    const void* data;
    std::vector<int64_t> shape;
  };

  // Gets the position of an output among those that were asked for, and its value. The value is
  // valid only during the call.
  using OnOutput = absl::FunctionRef<absl::Status(size_t, const Value&)>;

  // `folder` is where any weights that are not in `bytes` lie. An empty `provider` is the CPU.
  static absl::StatusOr<std::unique_ptr<Graph>> Load(std::span<const std::byte> bytes,
                                                     const std::string& folder,
                                                     const std::string& provider);

  // Returns "ONNX Runtime 1.24.2", or "no ONNX Runtime".
  static std::string Library();

  virtual ~Graph() = default;

  virtual const std::vector<Port>& inputs() const = 0;
  virtual const std::vector<Port>& outputs() const = 0;

  // Runs on the calling thread. `inputs` has a value of the declared type for each port, and is
  // read in place.
  virtual absl::Status Run(std::span<const Value> inputs, std::span<const uint32_t> outputs,
                           OnOutput on_output) const = 0;
};

}  // namespace sparch
