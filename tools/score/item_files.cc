#include "tools/score/item_files.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "base/status.h"
#include "tools/score/features.h"
#include "tools/score/inputs.h"

namespace sparch::score {
namespace {

constexpr size_t kItemsAtOnce = 8192;

class ItemFiles final : public tools::ItemSource {
 public:
  ItemFiles(Layout layout, ReadOptions reading, CellSyntax syntax, const tools::WantedItems& wanted)
      : layout_(std::move(layout)),
        reading_(std::move(reading)),
        syntax_(std::move(syntax)),
        may_repeat_(wanted.may_repeat),
        replaces_(wanted.replaces) {}

  // Reads the first rows, which decide the columns.
  absl::Status Start(const std::vector<std::string>& paths, const tools::WantedItems& wanted) {
    absl::StatusOr<Inputs> inputs = Inputs::Open(paths, reading_);
    if (!inputs.ok()) return inputs.status();
    inputs_.emplace(*std::move(inputs));
    if (auto status = ReadRows(); !status.ok()) return status;
    rows_are_new_ = true;
    size_t feature = 1;
    for (const CatalogColumn& column : wanted.required) Choose(column, feature++);
    for (const CatalogColumn& column : wanted.optional) {
      const Layout::Feature& described = layout_.features[feature];
      if (FirstRowWith(described) || layout_.wanted[described.columns[0]].required) {
        Choose(column, feature++);
      } else {
        passed_over_.push_back(feature++);
      }
    }
    return absl::OkStatus();
  }

  const std::vector<CatalogColumn>& columns() const override { return columns_; }

  absl::StatusOr<ItemColumns> Read() override {
    absl::Status status = std::exchange(rows_are_new_, false) ? absl::OkStatus() : ReadRows();
    if (!status.ok()) return status;
    if (rows_.size() == 0) return ItemColumns();
    features_.Parse(rows_);
    if (status = CheckRows(); !status.ok()) return status;
    ItemColumns items{features_.values(0).ids};
    for (size_t c = 0; c < columns_.size(); ++c) {
      const Features::Values& values = features_.values(chosen_[c]);
      ItemColumns::Column& column = items.columns.emplace_back();
      column.ids = values.ids;
      if (columns_[c].dim > 0 || columns_[c].weighted) column.floats = values.floats;
      for (size_t row = 0; columns_[c].dim == 0 && row < rows_.size(); ++row)
        column.lengths.push_back(static_cast<int32_t>(values.starts[row + 1] - values.starts[row]));
    }
    return items;
  }

  std::string Locate(size_t item) const override { return rows_.Locate(item); }

 private:
  absl::Status ReadRows() {
    absl::StatusOr<Rows> rows = inputs_->Read(kItemsAtOnce);
    if (!rows.ok()) return rows.status();
    rows_ = *std::move(rows);
    return absl::OkStatus();
  }

  // From here on, every file must have the column.
  void Choose(const CatalogColumn& column, size_t feature) {
    columns_.push_back(column);
    chosen_.push_back(feature);
    for (const size_t c : layout_.features[feature].columns) reading_.wanted[c].required = true;
  }

  std::optional<size_t> FirstRowWith(const Layout::Feature& feature) const {
    for (size_t row = 0; row < rows_.size(); ++row) {
      if (rows_.columns[feature.columns[0]].Has(row)) return row;
    }
    return std::nullopt;
  }

  absl::Status CheckRows() {
    const Features::Values& keys = features_.values(0);
    const std::string& key_column = layout_.wanted[0].name;
    for (size_t row = 0; row < rows_.size(); ++row) {
      const size_t count = keys.starts[row + 1] - keys.starts[row];
      if (const auto error = rows_.errors.find(row); error != rows_.errors.end()) {
        return Invalid(rows_.Locate(row, error->second.column), ": ",
                       count == 1 ? Cat("item ", keys.ids[row], ": ") : "", error->second.message);
      }
      if (count != 1) {
        return Invalid(
            rows_.Locate(row, key_column), ": ",
            count == 0 ? "the key is empty" : Cat("it has ", count, " ids, but a key is one id"));
      }
      if (!may_repeat_ && !keys_.insert(keys.ids[row]).second)
        return Invalid(rows_.Locate(row, key_column), ": item ", keys.ids[row], " is listed twice");
      for (size_t c = 0; replaces_ && c < columns_.size(); ++c) {
        if (rows_.columns[layout_.features[chosen_[c]].columns[0]].Has(row)) continue;
        return Invalid(rows_.Locate(row, columns_[c].name), ": item ", keys.ids[row],
                       " lacks it; an item is replaced whole, so give null to leave it empty");
      }
    }
    for (const size_t feature : passed_over_) {
      if (const std::optional<size_t> row = FirstRowWith(layout_.features[feature])) {
        return Invalid(rows_.Locate(*row, layout_.features[feature].name),
                       ": the first rows lack this column",
                       replaces_ ? ", and so does the catalog"
                                 : "; list the catalog's columns with --features");
      }
    }
    return absl::OkStatus();
  }

  const Layout layout_;
  ReadOptions reading_;
  const CellSyntax syntax_;
  const bool may_repeat_;
  const bool replaces_;
  std::optional<Inputs> inputs_;
  Features features_{layout_, syntax_};

  std::vector<CatalogColumn> columns_;
  // These two hold positions in the layout's features.
  std::vector<size_t> chosen_;
  std::vector<size_t> passed_over_;

  Rows rows_;
  bool rows_are_new_ = false;
  absl::flat_hash_set<int64_t> keys_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<tools::ItemSource>> OpenItemFiles(
    const InputOptions& input, const std::vector<std::string>& paths,
    const tools::WantedItems& wanted) {
  absl::StatusOr<Layout> layout = Layout::ForItems(wanted, input);
  absl::StatusOr<ReadOptions> reading = layout.ok() ? layout->Reading(input) : layout.status();
  if (!reading.ok()) return reading.status();
  auto files =
      std::make_unique<ItemFiles>(*std::move(layout), *std::move(reading), input.syntax, wanted);
  if (auto status = files->Start(paths, wanted); !status.ok()) return status;
  return files;
}

absl::Status ReadKeyList(const InputOptions& input, const std::string& list,
                         std::vector<int64_t>& keys) {
  Column column;
  column.AddCell(list);
  return ReadIds(column, 0, {.list_separator = ",", .hex_ids = input.syntax.hex_ids}, keys);
}

}  // namespace sparch::score
