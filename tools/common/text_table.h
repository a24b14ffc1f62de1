#pragma once

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

#include "base/text.h"

namespace sparch::tools {

// Prints rows of text in aligned columns. Cells are escaped, so they cannot control the terminal.
class TextTable {
 public:
  explicit TextTable(std::vector<std::string> header) : widths_(header.size()) {
    Add(std::move(header));
  }

  // `row` may have at most as many cells as the header.
  void Add(std::vector<std::string> row) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Escape(row[i]);
      widths_[i] = std::max(widths_[i], row[i].size());
    }
    rows_.push_back(std::move(row));
  }

  void Print(std::ostream& out) const {
    for (const std::vector<std::string>& row : rows_) {
      std::string line;
      for (size_t i = 0; i < row.size(); ++i) {
        line += row[i] + std::string(widths_[i] - row[i].size() + 2, ' ');
      }
      out << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
    }
  }

 private:
  std::vector<size_t> widths_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace sparch::tools
