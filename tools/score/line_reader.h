#pragma once

#include <iconv.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct gzFile_s;  // NOLINT(readability-identifier-naming): zlib's

namespace sparch::score {

// Reads a file or a pipe line by line, as UTF-8, whether or not it is gzipped or in UTF-16. Errors
// start with its name.
class LineReader {
 public:
  static constexpr size_t kMaxLineBytes = size_t{64} << 20;

  // "-" is standard input.
  static absl::StatusOr<std::unique_ptr<LineReader>> Open(const std::string& path);

  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  const std::string& name() const { return name_; }
  // Returns the file's first bytes. Call it before Next.
  std::string_view start() const { return text_; }
  // If the file looks binary, this is the error to report in place of a malformed row.
  const absl::Status& binary_error() const { return binary_error_; }
  // Returns the fraction of a regular file that has been read, or 0 for a pipe.
  double fraction() const;

  // Returns the next line with its LF, CRLF or CR, or "" at the end. The next call invalidates it.
  absl::StatusOr<std::string_view> Next();

 private:
  LineReader(std::string name, gzFile_s* file, uint64_t size)
      : name_(std::move(name)), file_(file), size_(size) {}

  absl::Status ReadMore(std::string& bytes);
  absl::Status Fill();
  // Moves whole characters from `undecoded_` to `text_`.
  absl::Status Decode();

  const std::string name_;
  gzFile_s* file_;
  const uint64_t size_;
  iconv_t decoder_ = nullptr;  // UTF-8 needs no decoder.
  absl::Status binary_error_;
  bool ended_ = false;
  std::string undecoded_;
  std::string text_;
  size_t next_ = 0;  // The next line starts here in text_.
};

}  // namespace sparch::score
