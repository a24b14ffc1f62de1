#pragma once

#include <memory>
#include <string>

#include "tools/score/block.h"

namespace sparch::score {

// A kind of output file. Blocks are encoded one by one and appended to a spool, so that a job can
// stop after any. Thread-safe.
class Format {
 public:
  virtual ~Format() = default;

  // Whether kept columns must be UTF-8.
  virtual bool needs_utf8() const { return true; }
  // What the spool starts with.
  virtual std::string Header() const { return ""; }
  virtual absl::StatusOr<std::string> Encode(const Block& block) const = 0;
  // Makes the output from the whole spool, beside it, and returns its path.
  virtual absl::StatusOr<std::string> Finish(const std::string& spool) const { return spool; }
};

// `layout` outlives these. Lists in CSV are as in JSON, unless there is a `list_separator`.
std::unique_ptr<Format> MakeCsvFormat(const Layout& layout, char delimiter,
                                      const std::string& list_separator);
std::unique_ptr<Format> MakeJsonLinesFormat(const Layout& layout);

// The file of rows that were set aside: CSV, or else JSON Lines.
std::string BadRowsHeader(bool csv);
std::string EncodeBadRows(const Rows& rows, bool csv);

}  // namespace sparch::score
