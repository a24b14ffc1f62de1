#include <algorithm>
#include <deque>
#include <set>

#include "base/status.h"
#include "tools/score/names.h"
#include "tools/score/text_sources.h"

namespace sparch::score {
namespace {

constexpr std::string_view kDelimiters = "\t,;|";
// The header is looked for in this many lines, or bytes.
constexpr size_t kLeadingLines = 100;
constexpr size_t kLeadingBytes = size_t{4} << 20;
// For a file of one column.
constexpr char kNoDelimiter = '\n';

std::string_view WithoutEnding(std::string_view line) {
  return line.substr(0, line.find_last_not_of("\r\n") + 1);
}

// Splits a record into fields, a line at a time, since a quoted field may span several.
class Splitter {
 public:
  explicit Splitter(char delimiter) : delimiter_(delimiter) {}

  // Returns false if the record goes on in the next line.
  bool Add(std::string_view line) {
    if (!in_quotes_) count_ = 0;
    std::string_view rest = WithoutEnding(line);
    const std::string_view ending = line.substr(rest.size());
    while (true) {
      const std::string_view whole = rest;
      const bool goes_on = in_quotes_;
      if (!goes_on) StartField(rest);
      std::string& field = fields_[count_ - 1];
      const bool quoted = in_quotes_;
      if (quoted && !ReadQuoted(rest, field)) {
        field += ending;
        return false;
      }
      size_t end = std::min(rest.find(delimiter_), rest.size());
      if (!quoted) {
        field = rest.substr(0, end);
      } else if (!Trim(rest.substr(0, end)).empty()) {
        // Files that never quote can still have a field that starts with a quotation.
        stray_quote_ |= goes_on;
        rest = whole;
        field = rest.substr(0, end = std::min(rest.find(delimiter_), rest.size()));
      }
      if (end == rest.size()) return true;
      rest.remove_prefix(end + 1);
    }
  }

  char delimiter() const { return delimiter_; }
  std::span<const std::string> fields() const { return std::span(fields_).first(count_); }
  // A quote that was never meant to open a field has swallowed lines.
  bool stray_quote() const { return stray_quote_; }

 private:
  void StartField(std::string_view& rest) {
    if (count_ == fields_.size()) fields_.emplace_back();
    fields_[count_++].clear();
    const size_t first = delimiter_ == ' ' ? 0 : rest.find_first_not_of(' ');
    in_quotes_ = first < rest.size() && rest[first] == '"';
    if (in_quotes_) rest.remove_prefix(first + 1);
  }

  bool ReadQuoted(std::string_view& rest, std::string& field) {
    for (size_t quote = 0; (quote = rest.find('"')) != std::string_view::npos;
         rest.remove_prefix(1)) {
      field += rest.substr(0, quote);
      rest.remove_prefix(quote + 1);
      if (!rest.starts_with('"')) {
        in_quotes_ = false;
        return true;
      }
      field += '"';
    }
    field += rest;
    return false;
  }

  char delimiter_;
  std::vector<std::string> fields_;
  size_t count_ = 0;
  bool in_quotes_ = false;
  bool stray_quote_ = false;
};

std::vector<std::string> SplitLine(std::string_view line, char delimiter) {
  Splitter splitter(delimiter);
  splitter.Add(line);
  return {splitter.fields().begin(), splitter.fields().end()};
}

bool IsBlank(std::string_view text) { return Trim(text).empty(); }

class DelimitedSource final : public Source {
 public:
  DelimitedSource(std::unique_ptr<LineReader> lines, const ReadOptions& options)
      : lines_(std::move(lines)),
        options_(options),
        delimiters_(options.delimiter != 0 ? std::string(1, options.delimiter) : kDelimiters) {}

  absl::Status Start() {
    for (size_t bytes = 0; leading_.size() < kLeadingLines && bytes < kLeadingBytes;) {
      const absl::StatusOr<std::string_view> line = lines_->Next();
      if (!line.ok()) return line.status();
      if (line->empty()) break;
      bytes += leading_.emplace_back(*line).size();
    }
    absl::Status status = options_.header.empty() ? FindHeader() : FindDelimiter();
    const auto positions = MatchColumns(header_, options_.wanted);
    status.Update(positions.status());
    if (!status.ok()) return At(status, lines_->name());
    positions_ = *positions;
    if (header_.size() == 1 && options_.delimiter == 0) splitter_ = Splitter(kNoDelimiter);
    named_ = header_.size();
    while (named_ > 1 && IsBlank(header_[named_ - 1])) --named_;
    all_features_ = std::ranges::all_of(
        std::span(header_).first(named_),
        [this](const std::string& name) { return options_.feature_columns.contains(Fold(name)); });
    return absl::OkStatus();
  }

  absl::StatusOr<Rows> Read(size_t count) override {
    Rows rows{.file = lines_->name(), .columns = std::vector<Column>(positions_.size())};
    for (size_t bytes = 0; rows.size() < count && bytes < kMaxBytes; bytes += record_.size()) {
      const uint64_t line = line_ + 1;
      if (auto status = ReadRecord(); !status.ok()) return status;
      if (record_.empty()) break;
      const std::span<const std::string> fields = splitter_.fields();
      // A spreadsheet saves a blank row as empty cells. Where all are features, those are empty
      // bags.
      const bool no_cells = fields.size() == 1 && IsBlank(record_);
      if (no_cells && named_ == 1 && blank_line_ == 0) blank_line_ = line;
      const bool blank_row = !no_cells && !all_features_ && std::ranges::all_of(fields, IsBlank);
      blank_rows_ += blank_row ? 1 : 0;
      if (no_cells || blank_row || IsHeader(fields)) continue;
      if (blank_line_ != 0) {
        return Invalid(
            lines_->name(), ": line ", blank_line_,
            " is blank, which in a file of one column may be a row; write \"\" for an empty cell");
      }
      AddRow(fields, line, rows);
    }
    return rows;
  }

  double fraction() const override { return lines_->fraction(); }
  uint64_t blank_rows() const override { return blank_rows_; }

 private:
  // The first line with every column that is needed. Those before it are a title.
  absl::Status FindHeader() {
    std::set<std::string> needed;
    for (const Wanted& column : options_.wanted) {
      if (column.required) needed.insert(Fold(column.name));
    }
    std::pair<size_t, size_t> best;  // the needed names that it has, and its fields
    size_t best_line = 0;
    for (size_t l = 0; l < leading_.size() && (best.second == 0 || best.first < needed.size());
         ++l) {
      for (const char delimiter : IsBlank(leading_[l]) ? "" : delimiters_) {
        const std::vector<std::string> names = SplitLine(leading_[l], delimiter);
        std::set<std::string> found;
        for (const std::string& name : names) {
          if (needed.contains(Fold(name))) found.insert(Fold(name));
        }
        if (found.size() <= best.first && best.second > 0 && l != best_line) continue;
        if (std::pair(found.size(), names.size()) <= best) continue;
        best = {found.size(), names.size()};
        best_line = l;
        header_ = names;
        splitter_ = Splitter(delimiter);
      }
    }
    if (best.second == 0) return Invalid("it is empty");
    if (best.first == 0 && !needed.empty())
      return Invalid(MatchColumns(header_, options_.wanted).status().message(),
                     ", and --columns names those of a file with no header");
    line_ = best_line + 1;
    leading_.erase(leading_.begin(), leading_.begin() + static_cast<ptrdiff_t>(line_));
    return absl::OkStatus();
  }

  absl::Status FindDelimiter() {
    header_ = options_.header;
    size_t most = 0;
    for (const std::string& line : leading_) {
      for (const char delimiter : IsBlank(line) ? "" : delimiters_) {
        const size_t fields = SplitLine(line, delimiter).size();
        most = std::max(most, fields);
        splitter_ = Splitter(delimiter);
        if (fields == header_.size()) return absl::OkStatus();
      }
    }
    if (most == 0 || options_.delimiter != 0) return absl::OkStatus();
    return Invalid("--columns names ", header_.size(), " columns, but its lines have ", most);
  }

  absl::Status ReadRecord() {
    record_.clear();
    const uint64_t first = line_ + 1;
    bool each_is_a_row = header_.size() > 1;
    for (bool whole = false; !whole; ++line_) {
      const absl::StatusOr<std::string_view> line =
          leading_.empty() ? lines_->Next() : std::string_view(leading_.front());
      if (!line.ok()) return line.status();
      if (line->empty() && record_.empty()) break;
      record_ += *line;
      // Files that were joined end to end have a byte-order mark at each joint.
      whole = splitter_.Add(line->starts_with("\uFEFF") ? line->substr(3) : *line);
      if (line->empty() || splitter_.stray_quote() || record_.size() > LineReader::kMaxLineBytes)
        return Invalid(lines_->name(), ": line ", first,
                       ": a quote opens a cell, and none closes it");
      if (!whole || line_ >= first) {
        each_is_a_row =
            each_is_a_row &&
            std::cmp_equal(std::ranges::count(*line, splitter_.delimiter()) + 1, header_.size());
        if (whole && each_is_a_row) {
          return Invalid(lines_->name(), ": lines ", first, " to ", line_ + 1,
                         " each look like a row, but quotes join them into one; "
                         "save the file with its cells quoted");
        }
      }
      if (!leading_.empty()) leading_.pop_front();
    }
    return absl::OkStatus();
  }

  bool IsHeader(std::span<const std::string> fields) const {
    return std::ranges::equal(fields, header_, [](const std::string& a, const std::string& b) {
      return Fold(a) == Fold(b);
    });
  }

  void AddRow(std::span<const std::string> fields, uint64_t line, Rows& rows) const {
    const bool fits =
        fields.size() >= named_ &&
        std::ranges::all_of(fields.subspan(std::min(header_.size(), fields.size())), IsBlank);
    if (!fits)
      rows.faults[rows.size()] = {
          "", Cat("it has ", fields.size(), " cells, but there are ", header_.size(), " columns")};
    rows.places.push_back(line);
    for (size_t c = 0; c < positions_.size(); ++c)
      rows.columns[c].AddCell(fits && positions_[c] && *positions_[c] < fields.size()
                                  ? fields[*positions_[c]]
                                  : std::string_view());
    if (options_.raw) rows.raw.AddCell(WithoutEnding(record_));
  }

  const std::unique_ptr<LineReader> lines_;
  const ReadOptions& options_;
  const std::string delimiters_;
  std::deque<std::string> leading_;  // read, but not yet used
  uint64_t line_ = 0;                // the last that was used
  Splitter splitter_{kNoDelimiter};
  std::string record_;
  std::vector<std::string> header_;
  size_t named_ = 0;  // without the nameless columns at its end
  std::vector<std::optional<size_t>> positions_;
  bool all_features_ = false;
  uint64_t blank_line_ = 0;
  uint64_t blank_rows_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Source>> OpenDelimited(std::unique_ptr<LineReader> lines,
                                                      const ReadOptions& options) {
  auto source = std::make_unique<DelimitedSource>(std::move(lines), options);
  if (auto status = source->Start(); !status.ok()) return status;
  return source;
}

}  // namespace sparch::score
