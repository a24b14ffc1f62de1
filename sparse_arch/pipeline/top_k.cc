#include "sparse_arch/pipeline/top_k.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/status.h"
#include "kernels/half.h"

namespace sparch {
namespace {

constexpr std::string_view kIndices = "top_k.indices";
constexpr std::string_view kLengths = "top_k.lengths";

struct Selection {
  std::vector<int32_t> rows;     // among all candidates
  std::vector<int32_t> indices;  // the same, within their requests
  std::vector<int32_t> lengths;  // by request
};

size_t RowElements(const Tensor& tensor) {
  return tensor.rank == 1 ? 1 : static_cast<size_t>(tensor.steps * tensor.columns);
}

absl::StatusOr<Selection> Select(const Request& request, std::span<const Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (tensor.name == kIndices || tensor.name == kLengths)
      return Invalid("top_k: output ", Quote(tensor.name), " clashes with its own");
    if (tensor.per_candidate && tensor.sequence && tensor.rank == 2)
      return Invalid("top_k: output ", Quote(tensor.name), " has a row per id, not per candidate");
  }
  const auto by = request.top_k.output.empty()
                      ? tensors.begin()
                      : std::ranges::find(tensors, request.top_k.output, &Tensor::name);
  if (!by->per_candidate || by->type != DataType::kFp32 || RowElements(*by) != 1)
    return Invalid("top_k: output ", Quote(by->name), " does not have one value per candidate");

  Selection selection;
  std::vector<int32_t> order;
  int32_t first = 0;
  for (const int32_t count : request.candidates) {
    const float* scores = reinterpret_cast<const float*>(by->data.data()) + first;
    const auto rank = [scores](int32_t c) {
      return std::tuple(std::isnan(scores[c]), std::isnan(scores[c]) ? 0 : -scores[c], c);
    };
    order.resize(count);
    std::iota(order.begin(), order.end(), 0);
    const int32_t kept = selection.lengths.emplace_back(std::min(count, request.top_k.k));
    std::ranges::partial_sort(order, order.begin() + kept, {}, rank);
    for (const int32_t c : std::span(order).first(kept)) {
      selection.indices.push_back(c);
      selection.rows.push_back(first + c);
    }
    first += count;
  }
  return selection;
}

Tensor Integers(std::string_view name, std::span<const int32_t> values) {
  return {.name = name,
          .type = DataType::kInt32,
          .rank = 1,
          .rows = std::ssize(values),
          .data = std::as_bytes(values)};
}

// `from` has elements of four bytes.
std::byte* Convert(std::span<const std::byte> from, DataType type, std::byte* to) {
  if (SizeOf(type) == 4) return std::ranges::copy(from, to).out;
  const std::span floats(reinterpret_cast<const float*>(from.data()), from.size() / sizeof(float));
  const auto narrow = type == DataType::kFp16 ? FloatToFp16 : FloatToBf16;
  return reinterpret_cast<std::byte*>(
      std::ranges::transform(floats, reinterpret_cast<uint16_t*>(to), narrow).out);
}

}  // namespace

absl::Status Assemble(const Request& request, std::span<const Tensor> tensors, const Limits& limits,
                      OutputAllocator& allocator, Result& result) {
  const bool select = request.top_k.k > 0;
  const absl::StatusOr<Selection> selection = select ? Select(request, tensors) : Selection();
  if (!selection.ok()) return selection.status();
  result.outputs.assign(tensors.begin(), tensors.end());
  if (select) {
    result.outputs.push_back(Integers(kIndices, selection->indices));
    result.outputs.push_back(Integers(kLengths, selection->lengths));
  }

  size_t bytes = 0;
  size_t name_bytes = 0;
  for (Tensor& tensor : result.outputs) {
    if (select && tensor.per_candidate) tensor.rows = std::ssize(selection->rows);
    if (tensor.type == DataType::kFp32) tensor.type = request.output_type;
    bytes += OutputAllocator::Aligned(tensor.rows * RowElements(tensor) * SizeOf(tensor.type));
    name_bytes += tensor.name.size();
  }
  if (bytes > limits.max_output_bytes)
    return Invalid("the outputs would take ", OverLimit(bytes, limits.max_output_bytes));
  absl::StatusOr<Lease> lease = allocator.Allocate(bytes);
  if (!lease.ok()) return lease.status();
  result.lease = *std::move(lease);
  result.names.resize(name_bytes);

  std::byte* start = result.lease.bytes().data();
  char* name = result.names.data();
  for (Tensor& tensor : result.outputs) {
    std::byte* end = start;
    if (const size_t size = RowElements(tensor) * sizeof(float); select && tensor.per_candidate) {
      for (const int32_t row : selection->rows)
        end = Convert(tensor.data.subspan(row * size, size), tensor.type, end);
    } else {
      end = Convert(tensor.data, tensor.type, end);
    }
    tensor.data = {start, end};
    start += OutputAllocator::Aligned(tensor.data.size());
    std::ranges::copy(tensor.name, name);
    tensor.name = {name, tensor.name.size()};
    name += tensor.name.size();
  }
  return absl::OkStatus();
}

}  // namespace sparch
