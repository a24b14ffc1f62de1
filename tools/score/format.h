#pragma once

#include <memory>
#include <string>

#include "tools/score/block.h"

namespace sparch::score {

// Writes one kind of output file. Blocks are encoded one by one and appended to the partial output,
// so that a job can resume after any block. Thread-safe.
class Format {
 public:
  virtual ~Format() = default;

  // Returns true if kept columns must be UTF-8.
  virtual bool needs_utf8() const { return true; }
  // Returns what comes before the first block.
  virtual std::string Header() const { return ""; }
  virtual absl::StatusOr<std::string> Encode(const Block& block) const = 0;
  // Makes the final file beside `partial`, which has all blocks, and returns its path.
  virtual absl::StatusOr<std::string> Finish(const std::string& partial) const { return partial; }
};

// `layout` must outlive these. Lists in CSV are as in JSON, unless there is a `list_separator`.
std::unique_ptr<Format> MakeCsvFormat(const Layout& layout, char delimiter,
                                      const std::string& list_separator);
std::unique_ptr<Format> MakeJsonLinesFormat(const Layout& layout);

// These two encode the --bad-rows file, as CSV or else as JSON Lines.
std::string BadRowsHeader(bool csv);
std::string EncodeBadRows(const Rows& rows, bool csv);

}  // namespace sparch::score
