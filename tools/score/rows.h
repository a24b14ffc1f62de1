// What every kind of input file is read into.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sparch::score {

// A column that a job reads.
struct Wanted {
  std::string name;
  bool required = true;
  bool kept = false;  // it is copied to the output, not parsed
};

// One column of some rows: text, or numbers that are typed already. One that the file lacks has
// empty text.
struct Column {
  enum class Kind : uint8_t { kText, kIntegers, kFloats };

  std::string_view Cell(size_t row) const {
    return std::string_view(text).substr(starts[row], starts[row + 1] - starts[row]);
  }
  void AddCell(std::string_view cell, bool json = false) {
    starts.push_back((text += cell).size());
    is_json.push_back(json);
  }

  Kind kind = Kind::kText;
  // Row r has [starts[r], starts[r + 1]) of the text or of the numbers.
  std::vector<size_t> starts = {0};
  std::string text;
  std::vector<bool> is_json;  // by row: the text is a JSON value other than a string
  std::vector<int64_t> integers;
  bool is_unsigned = false;
  std::vector<double> floats;  // NaN is a missing one
  double exact_below = 0;  // integers of this size may have been rounded on their way to a float
};

// Why a row cannot be scored.
struct Fault {
  std::string column;  // or empty
  std::string why;
};

// Neighbouring rows of one file.
struct Rows {
  size_t size() const { return places.size(); }

  std::string file;
  std::string_view unit = "line";  // of `places`, which count from 1
  std::vector<uint64_t> places;
  std::vector<Column> columns;  // one for each that is wanted
  std::map<size_t, Fault> faults;
  Column raw;  // each row as it was written, if that was asked for
  // The kept columns of a Parquet file, with their types, if those were asked for.
  std::shared_ptr<const void> typed;
};

struct ReadOptions {
  std::vector<Wanted> wanted;
  std::vector<std::string> header;  // for delimited text that has none
  char delimiter = 0;               // 0 finds it
  bool raw = false;
  bool typed = false;
  std::set<std::string> feature_columns;  // folded; of all of the model's features, wanted or not
};

// One input file. Errors start with its name.
class Source {
 public:
  // Rows end early once they hold this much text.
  static constexpr size_t kMaxBytes = size_t{8} << 20;

  virtual ~Source() = default;

  // The next rows, at most `count`; none at the end.
  virtual absl::StatusOr<Rows> Read(size_t count) = 0;
  // Passes over some rows, at most `count`, and says how many; 0 at the end.
  virtual absl::StatusOr<uint64_t> Skip(uint64_t count) {
    const absl::StatusOr<Rows> rows = Read(std::min<uint64_t>(count, 4096));
    return rows.ok() ? absl::StatusOr<uint64_t>(rows->size()) : rows.status();
  }
  // How much of the file has been read, from 0 to 1.
  virtual double fraction() const = 0;
  // Rows of only empty cells that were taken for blank lines.
  virtual uint64_t blank_rows() const { return 0; }
};

}  // namespace sparch::score
