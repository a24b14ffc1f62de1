#include "tools/score/cells.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "absl/strings/match.h"
#include "base/status.h"
#include "tools/score/names.h"

namespace sparch::score {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// Holds one value of a cell. --ids hex and --decimal-comma do not apply to a JSON number.
struct Item {
  std::string_view text;
  bool json_number;
};

template <typename Number, typename... Base>
bool ParseExactly(std::string_view text, Number& number, Base... base) {
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return error == std::errc() && end == text.data() + text.size();
}

std::optional<int> ParseBoolean(std::string_view text) {
  if (absl::EqualsIgnoreCase(ToAbsl(text), "true")) return 1;
  return absl::EqualsIgnoreCase(ToAbsl(text), "false") ? std::optional(0) : std::nullopt;
}

absl::Status BadItem(std::string_view text, std::string_view what, const CellSyntax& syntax) {
  const char* hint = "";
  const std::string word = NormalizeName(text);
  if (word == "na" || word == "n/a" || word == "nan" || word == "null" || word == "none" ||
      word == "\\n") {
    hint = "; leave the cell empty if there is none";
  } else if (syntax.list_separator.empty() && text.find_first_of("^|;, ") != kNotFound) {
    hint = "; a list needs --list-separator, and a number has no separator between thousands";
  } else if (what == "an id" && !syntax.hex_ids &&
             word.find_first_not_of("0123456789abcdefx") == kNotFound &&
             word.find_first_of("abcdefx") != kNotFound) {
    hint = "; hexadecimal ids need --ids hex";
  }
  return Invalid(Quote(text), " is not ", what, hint);
}

absl::Status RoundedId(const std::string& id) {
  return Invalid(id, " has been through a float, which loses the last digits of a large id");
}

template <typename Take>
absl::Status ForEachItem(const Column& column, size_t row, const CellSyntax& syntax,
                         const Take& take) {
  std::string_view rest = Trim(column.Cell(row));
  const bool json = column.is_json[row];
  std::string_view separator = json ? "" : std::string_view(syntax.list_separator);
  const bool bracketed = rest.starts_with('[') && rest.ends_with(']');
  if (bracketed) {
    rest = Trim(rest.substr(1, rest.size() - 2));
    // NumPy prints its arrays with spaces.
    if (separator.empty() || rest.find(separator) == kNotFound)
      separator = rest.find(',') != kNotFound ? "," : " ";
  }
  while (!rest.empty()) {
    const size_t end = separator.empty() ? kNotFound : rest.find(separator);
    std::string_view item = Trim(rest.substr(0, end));
    rest = end == kNotFound ? "" : Trim(rest.substr(end + separator.size()));
    const bool quoted = bracketed && item.size() > 1 && item.front() == item.back() &&
                        (item[0] == '"' || item[0] == '\'');
    if (quoted) item = item.substr(1, item.size() - 2);
    if (auto status = take(Item{item, json && !quoted}); !status.ok()) return status;
  }
  return absl::OkStatus();
}

absl::Status AppendId(Item item, const CellSyntax& syntax, std::vector<int64_t>& ids) {
  std::string_view text = item.text;
  const bool hex = syntax.hex_ids && !item.json_number;
  const bool negative = !hex && text.starts_with('-');
  if (negative || (!hex && text.starts_with('+'))) text.remove_prefix(1);
  if (hex && (text.starts_with("0x") || text.starts_with("0X"))) text.remove_prefix(2);
  uint64_t magnitude = 0;
  bool parsed = ParseExactly(text, magnitude, hex ? 16 : 10);
  // Data frames write 7 as 7.0 once a column has a gap.
  if (const size_t point = text.find_first_of(".,"); !parsed && !hex && point != kNotFound) {
    const std::string_view zeros = text.substr(point + 1);
    parsed = (text[point] == '.' || syntax.decimal_comma) &&
             zeros.find_first_not_of('0') == kNotFound &&
             ParseExactly(text.substr(0, point), magnitude, 10);
    if (parsed && !item.json_number && zeros.size() == 3 && magnitude > 0 && magnitude < 1000)
      return Invalid(Quote(item.text), " may be ", magnitude, " or ", magnitude,
                     "000; save ids as plain integers");
    if (parsed && magnitude >= uint64_t{1} << 53) return RoundedId(Quote(item.text));
  }
  if (!parsed && absl::StrContains(NormalizeName(text), "e+")) return RoundedId(Quote(item.text));
  if (const std::optional<int> truth = parsed ? std::nullopt : ParseBoolean(item.text)) {
    magnitude = *truth;
    parsed = true;
  }
  if (!parsed || (negative && magnitude > uint64_t{1} << 63))
    return BadItem(item.text, "an id", syntax);
  ids.push_back(static_cast<int64_t>(negative ? -magnitude : magnitude));
  return absl::OkStatus();
}

absl::Status AppendFloat(double value, std::vector<float>& floats) {
  return std::isinf(floats.emplace_back(static_cast<float>(value)))
             ? Invalid(value, " does not fit a float32")
             : absl::OkStatus();
}

absl::Status AppendFloat(Item item, const CellSyntax& syntax, std::vector<float>& floats) {
  std::string_view text = item.text;
  if (text.empty() || (item.json_number && text == "null")) return AppendFloat(NAN, floats);
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  std::string pointed;
  if (syntax.decimal_comma && !item.json_number) {
    if (text.find('.') != kNotFound)
      return Invalid(Quote(item.text), " has a point, in spite of --decimal-comma");
    std::ranges::replace_copy(text, std::back_inserter(pointed), ',', '.');
    text = pointed;
  }
  if (double value = 0; ParseExactly(text, value) && !std::isnan(value))
    return AppendFloat(value, floats);
  if (const std::optional<int> truth = ParseBoolean(text)) return AppendFloat(*truth, floats);
  if (std::ranges::count(text, ',') == 1 && text.find('.') == kNotFound)
    return Invalid(
        Quote(item.text),
        " is not a number; a decimal comma needs --decimal-comma, and a list --list-separator");
  return BadItem(item.text, "a number", syntax);
}

}  // namespace

absl::Status ReadIds(const Column& column, size_t row, const CellSyntax& syntax,
                     std::vector<int64_t>& ids) {
  if (column.kind == Column::Kind::kText)
    return ForEachItem(column, row, syntax, [&](Item item) { return AppendId(item, syntax, ids); });
  const size_t first = column.starts[row];
  const size_t end = column.starts[row + 1];
  for (size_t i = first; i < end; ++i) {
    if (column.kind == Column::Kind::kIntegers) {
      ids.push_back(column.integers[i]);
      continue;
    }
    const double value = column.floats[i];
    if (std::isnan(value) && end - first == 1) continue;
    if (value != std::trunc(value)) return Invalid(value, " is not an id");
    if (std::abs(value) >= column.exact_below) return RoundedId(Cat(value));
    ids.push_back(static_cast<int64_t>(value));
  }
  return absl::OkStatus();
}

absl::Status ReadFloats(const Column& column, size_t row, const CellSyntax& syntax,
                        std::vector<float>& floats) {
  if (column.kind == Column::Kind::kText)
    return ForEachItem(column, row, syntax,
                       [&](Item item) { return AppendFloat(item, syntax, floats); });
  for (size_t i = column.starts[row]; i < column.starts[row + 1]; ++i) {
    if (column.kind == Column::Kind::kFloats) {
      if (auto status = AppendFloat(column.floats[i], floats); !status.ok()) return status;
    } else if (column.is_unsigned) {
      floats.push_back(static_cast<float>(static_cast<uint64_t>(column.integers[i])));
    } else {
      floats.push_back(static_cast<float>(column.integers[i]));
    }
  }
  return absl::OkStatus();
}

}  // namespace sparch::score
