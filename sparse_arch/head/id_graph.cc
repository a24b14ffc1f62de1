#include "sparse_arch/head/id_graph.h"

#include "base/status.h"

namespace sparch {
namespace {

absl::Status CheckMatrix(const Graph::Port& port, int64_t columns) {
  const std::vector<int64_t>& shape = port.shape;
  if (shape.empty() || (shape.size() == 2 && shape[0] < 0 && (shape[1] < 0 || shape[1] == columns)))
    return absl::OkStatus();
  return Invalid("it must have the shape [any, ", columns, "]");
}

absl::StatusOr<Head::Input> MatchIdGraphInput(const Graph::Port& port, Schema& schema) {
  const std::optional<uint32_t> dense = schema.dense_index.Find(port.name);
  const std::optional<uint32_t> ids = FindIdsInput(schema, port.name);
  if (!dense && !ids && port.name != kMappingInput)
    return Invalid("the model has no such dense feature, or ids of a feature with a length");
  if (port.type != (dense ? DataType::kFp32 : DataType::kInt64))
    return Invalid("it must be of ", dense ? "float32" : "int64");
  if (!dense && !ids) return Head::Input{InputKind::kMapping};
  const uint32_t index = dense ? *dense : *ids;
  const uint32_t columns = dense ? schema.dense[index].dim : schema.features[index].length;
  if (auto status = CheckMatrix(port, columns); !status.ok()) return status;
  schema.id_graph_inputs.push_back({dense ? IdSource::kDense : IdSource::kFeature, index});
  return Head::Input{dense ? InputKind::kDense : InputKind::kIds, index};
}

}  // namespace

absl::StatusOr<std::shared_ptr<const IdGraph>> IdGraph::Bind(std::unique_ptr<Graph> graph,
                                                             Schema& schema) {
  graph->name = "id graph";
  auto bound = std::make_shared<IdGraph>(IdGraph{std::move(graph)});
  bound->independent_rows = bound->graph->Metadata(kIndependentRowsKey) == "true";
  schema.id_graph_inputs.clear();
  for (const Graph::Port& port : bound->graph->inputs()) {
    const absl::StatusOr<Head::Input> input = MatchIdGraphInput(port, schema);
    if (!input.ok()) return At(input.status(), "input ", Quote(port.name));
    bound->inputs.push_back(*input);
  }
  const std::vector<Graph::Port>& ports = bound->graph->outputs();
  for (const IdGraphOutput& output : schema.id_graph_outputs) {
    const auto port = std::ranges::find(ports, output.name, &Graph::Port::name);
    if (port == ports.end() || port->type != output.type) {
      return Invalid("it has no output ", Quote(output.name), " of ",
                     IsInteger(output.type) ? "int64" : "float32");
    }
    if (auto status = CheckMatrix(*port, output.length); !status.ok())
      return At(status, "output ", Quote(output.name));
    const auto position = static_cast<uint32_t>(port - ports.begin());
    if (std::ranges::count(bound->outputs, position) > 0)
      return Invalid("its output ", Quote(output.name), " is the source of two features");
    bound->outputs.push_back(position);
  }
  return bound;
}

}  // namespace sparch
