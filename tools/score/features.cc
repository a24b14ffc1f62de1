#include "tools/score/features.h"

#include <algorithm>
#include <cmath>

#include "base/status.h"

namespace sparch::score {

void Features::Parse(Rows& rows) {
  for (size_t f = 0; f < values_.size(); ++f) {
    const Layout::Feature& feature = layout_.features[f];
    const bool dense = !feature.defaults.empty();
    Values& values = values_[f];
    values.starts.assign(1, 0);
    values.ids.clear();
    values.floats.clear();
    values.has_weights = false;
    if (!(dense ? CopyDense(feature, rows, values) : CopyBags(feature, rows, values)))
      ParseCells(feature, rows, values);
    values.absent.assign(feature.in_catalog || layout_.key == f ? rows.size() : 0, false);
    for (size_t row = 0; row < values.absent.size(); ++row)
      values.absent[row] =
          std::ranges::none_of(feature.columns, [&](size_t c) { return rows.columns[c].Has(row); });
  }
}

void Features::ParseCells(const Layout::Feature& feature, Rows& rows, Values& values) const {
  const bool dense = !feature.defaults.empty();
  for (size_t row = 0; row < rows.size(); ++row) {
    size_t column = 0;
    const absl::Status status = dense ? ParseDense(feature, rows, row, values, column)
                                      : ParseBag(feature, rows, row, values, column);
    if (!status.ok()) {
      rows.errors.try_emplace(row,
                              RowError{layout_.wanted[column].name, std::string(status.message())});
      values.floats.resize(values.starts.back());
      if (!dense) values.ids.resize(values.starts.back());
    }
    values.starts.push_back(values.floats.size());
  }
  if (!dense && !values.has_weights) values.floats.clear();
}

bool Features::CopyBags(const Layout::Feature& feature, const Rows& rows, Values& values) {
  const Column& column = rows.columns[feature.columns[0]];
  const auto is_empty = [&](size_t c) { return rows.columns[c].starts.back() == 0; };
  if (feature.weighted || feature.columns.size() > 1 || column.kind != Column::Kind::kIntegers ||
      !std::ranges::all_of(feature.weights, is_empty)) {
    return false;
  }
  values.starts = column.starts;
  values.ids = column.integers;
  return true;
}

bool Features::CopyDense(const Layout::Feature& feature, const Rows& rows, Values& values) {
  const size_t dim = feature.defaults.size();
  const auto is_plain = [&](size_t c) {
    const Column& column = rows.columns[c];
    const auto fits = [](double value) {
      return std::abs(value) <= std::numeric_limits<float>::max();
    };
    return column.floats.size() == rows.size() &&
           std::ranges::adjacent_find(column.starts) == column.starts.end() &&
           std::ranges::all_of(column.floats, fits);
  };
  if (feature.columns.size() != dim || !std::ranges::all_of(feature.columns, is_plain))
    return false;
  values.floats.resize(rows.size() * dim);
  for (size_t d = 0; d < dim; ++d) {
    const std::vector<double>& column = rows.columns[feature.columns[d]].floats;
    for (size_t row = 0; row < column.size(); ++row)
      values.floats[row * dim + d] = static_cast<float>(column[row]);
  }
  for (size_t row = 1; row <= rows.size(); ++row) values.starts.push_back(row * dim);
  return true;
}

absl::Status Features::ParseBag(const Layout::Feature& feature, const Rows& rows, size_t row,
                                Values& values, size_t& column) const {
  const size_t start = values.ids.size();
  for (const size_t c : feature.columns) {
    if (auto status = ReadIds(rows.columns[column = c], row, syntax_, values.ids); !status.ok())
      return status;
  }
  for (const size_t c : feature.weights) {
    const Column& cells = rows.columns[column = c];
    if (cells.starts[row] == cells.starts[row + 1]) continue;
    if (auto status = ReadFloats(cells, row, syntax_, values.floats); !status.ok()) return status;
  }
  const size_t ids = values.ids.size() - start;
  const auto missing = [](float weight) { return std::isnan(weight); };
  // A data frame writes an empty cell as NaN.
  if (ids == 0 && values.floats.size() == start + 1 && missing(values.floats.back()))
    values.floats.pop_back();
  const std::span<const float> weights = std::span(values.floats).subspan(start);
  if (weights.empty() && !feature.weighted) {
    while (values.floats.size() < values.ids.size()) values.floats.push_back(1);
    return absl::OkStatus();
  }
  values.has_weights = true;
  if (std::ranges::any_of(weights, missing)) return Invalid("a weight is missing");
  return weights.size() == ids ? absl::OkStatus()
                               : Invalid(ids, " ids have ", weights.size(), " weights");
}

absl::Status Features::ParseDense(const Layout::Feature& feature, const Rows& rows, size_t row,
                                  Values& values, size_t& column) const {
  const size_t per_cell = feature.defaults.size() / feature.columns.size();
  const size_t start = values.floats.size();
  for (const size_t c : feature.columns) {
    const size_t before = values.floats.size();
    if (auto status = ReadFloats(rows.columns[column = c], row, syntax_, values.floats);
        !status.ok())
      return status;
    const size_t count = values.floats.size() - before;
    if (count == 0) values.floats.resize(before + per_cell, NAN);
    if (count != 0 && count != per_cell)
      return Invalid("it has ", count, " values, not ", per_cell);
  }
  for (size_t i = 0; i < feature.defaults.size(); ++i) {
    if (std::isnan(values.floats[start + i])) values.floats[start + i] = feature.defaults[i];
  }
  return absl::OkStatus();
}

bool Features::MustSend(size_t feature, std::span<const uint32_t> rows) {
  const Layout::Feature& described = layout_.features[feature];
  if (layout_.key != feature && !described.in_catalog) return true;
  const std::vector<bool>& keyless = values_[*layout_.key].absent;
  if (layout_.key == feature)
    return layout_.wanted[described.columns[0]].required ||
           !std::ranges::all_of(rows, [&](uint32_t row) { return keyless[row]; });
  const std::span<uint8_t> marks = arena_.Allocate<uint8_t>(rows.size());
  std::ranges::transform(rows, marks.begin(), [&](uint32_t row) {
    return values_[feature].absent[row] && !keyless[row] ? 1 : 0;
  });
  const size_t omitted = std::ranges::count(marks, 1);
  if (omitted > 0 && omitted < rows.size())
    omitted_.push_back({described.name, std::as_bytes(marks)});
  return omitted < rows.size();
}

bool Features::SameRequest(uint32_t a, uint32_t b) const {
  for (size_t f = 0; f < values_.size(); ++f) {
    if (!layout_.features[f].request_only) continue;
    const Values& values = values_[f];
    const auto same = [&](const auto& items) {
      const auto bytes = [&](uint32_t row) {
        return std::as_bytes(std::span(items).subspan(values.starts[row],
                                                      values.starts[row + 1] - values.starts[row]));
      };
      return items.empty() || std::ranges::equal(bytes(a), bytes(b));
    };
    if (!same(values.ids) || !same(values.floats)) return false;
  }
  return true;
}

template <typename T>
std::span<const std::byte> Features::Gather(const std::vector<T>& items, const Values& values,
                                            std::span<const uint32_t> rows) {
  if (rows.empty()) return {};
  const std::span<const T> all = std::span(items).subspan(
      values.starts[rows.front()], values.starts[rows.back() + 1] - values.starts[rows.front()]);
  if (rows.back() - rows.front() + 1 == rows.size()) return std::as_bytes(all);
  T* const first = arena_.Allocate<T>(all.size()).data();
  T* next = first;
  for (const uint32_t row : rows)
    next =
        std::copy(items.data() + values.starts[row], items.data() + values.starts[row + 1], next);
  return std::as_bytes(std::span(first, next));
}

Request Features::MakeRequest(std::span<const uint32_t> rows) {
  arena_.Reset();
  first_rows_.clear();
  counts_.clear();
  for (const uint32_t row : rows) {
    if (first_rows_.empty() || !SameRequest(first_rows_.back(), row)) {
      first_rows_.push_back(row);
      counts_.push_back(0);
    }
    ++counts_.back();
  }
  for (auto& side : sides_) side.clear();
  dense_.clear();
  omitted_.clear();
  for (size_t f = 0; f < values_.size(); ++f) {
    if (!MustSend(f, rows)) continue;
    const Layout::Feature& feature = layout_.features[f];
    const Values& values = values_[f];
    const std::span<const uint32_t> own = feature.request_only ? first_rows_ : rows;
    if (!feature.defaults.empty()) {
      dense_.push_back({feature.name, Gather(values.floats, values, own)});
      continue;
    }
    const std::span<std::string_view> key = arena_.Allocate<std::string_view>(1);
    key[0] = feature.name;
    const std::span<int32_t> lengths = arena_.Allocate<int32_t>(own.size());
    std::ranges::transform(own, lengths.begin(), [&](uint32_t row) {
      return static_cast<int32_t>(values.starts[row + 1] - values.starts[row]);
    });
    KeyedJagged& tensor = sides_.at(feature.request_only ? 0 : 1)
                              .emplace_back(KeyedJagged{key, std::as_bytes(lengths),
                                                        Gather(values.ids, values, own)});
    if (values.has_weights) tensor.weights = Gather(values.floats, values, own);
  }
  const std::span<std::string_view> outputs =
      arena_.Allocate<std::string_view>(layout_.outputs.size());
  std::ranges::transform(layout_.outputs, outputs.begin(), &Layout::Output::name);
  return {.candidates = counts_,
          .request_features = sides_[0],
          .candidate_features = sides_[1],
          .outputs = outputs.first(
              std::ranges::count(layout_.outputs, false, &Layout::Output::marks_unknown)),
          .dense_features = dense_,
          .omitted = omitted_};
}

}  // namespace sparch::score
