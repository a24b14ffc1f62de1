#pragma once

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
  // The first bytes, until Next is called.
  std::string_view start() const { return text_; }
  // Of a regular file; otherwise 0.
  double fraction() const;

  // With its ending, which is LF, CRLF or CR; empty at the end. It lasts until the next call.
  absl::StatusOr<std::string_view> Next();

 private:
  enum class Encoding : uint8_t { kUtf8, kUtf16Little, kUtf16Big };

  LineReader(std::string name, gzFile_s* file, uint64_t size)
      : name_(std::move(name)), file_(file), size_(size) {}

  absl::Status ReadMore(std::string& bytes);
  absl::Status Fill();
  // Moves whole characters from `undecoded_` to `text_`.
  absl::Status DecodeUtf16();

  const std::string name_;
  gzFile_s* file_;
  const uint64_t size_;
  Encoding encoding_ = Encoding::kUtf8;
  bool ended_ = false;
  std::string undecoded_;
  std::string text_;
  size_t next_ = 0;  // in text_
};

}  // namespace sparch::score
