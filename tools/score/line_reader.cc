#include "tools/score/line_reader.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <array>

#include "base/status.h"

namespace sparch::score {
namespace {

using namespace std::string_view_literals;

constexpr unsigned kBlockBytes = 256 << 10;

constexpr std::array<std::pair<std::string_view, const char*>, 9> kOtherFormats = {{
    {"PK\x03\x04", "it is a zip file or a workbook; unpack it, or save it as CSV"},
    {"\xD0\xCF\x11\xE0", "it is a workbook; save it as CSV"},
    {"\x28\xB5\x2F\xFD", "it is compressed with zstd; unpack it into a pipe"},
    {"BZh9", "it is compressed with bzip2; unpack it into a pipe"},
    {"\xFD\x37zXZ", "it is compressed with xz; unpack it into a pipe"},
    {"\x1F\x8B", "it is gzipped twice"},
    {"ARROW1", "it is an Arrow file; save it as Parquet"},
    {"\xFF\xFE\0\0"sv, "it is UTF-32; save it as UTF-8"},
    {"\0\0\xFE\xFF"sv, "it is UTF-32; save it as UTF-8"},
}};

void AppendUtf8(uint32_t code, std::string& out) {
  if (code < 0x80) return out.push_back(static_cast<char>(code));
  const int more = code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3);
  out += static_cast<char>(0xFF80 >> more | code >> 6 * more);
  for (int i = more - 1; i >= 0; --i) out += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
}

}  // namespace

absl::StatusOr<std::unique_ptr<LineReader>> LineReader::Open(const std::string& path) {
  const std::string name = path == "-" ? "standard input" : Escape(path);
  const int fd = path == "-" ? dup(STDIN_FILENO) : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  struct stat info{};
  if (fd < 0 || fstat(fd, &info) != 0) return ErrnoError(name);
  std::unique_ptr<LineReader> reader(
      new LineReader(name, gzdopen(fd, "rb"), S_ISREG(info.st_mode) ? info.st_size : 0));
  if (S_ISDIR(info.st_mode)) return Invalid(name, ": it is a folder; name the files in it");
  gzbuffer(reader->file_, kBlockBytes / 2);
  std::string& text = reader->text_;
  if (auto status = reader->ReadMore(text); !status.ok()) return status;
  for (const auto& [magic, why] : kOtherFormats) {
    if (text.starts_with(magic)) return Invalid(name, ": ", why);
  }
  // Without a mark, UTF-16 shows by the zero half of an ASCII character.
  const bool little =
      text.starts_with("\xFF\xFE") || (text.size() > 1 && text[0] != 0 && text[1] == 0);
  const bool big =
      text.starts_with("\xFE\xFF") || (text.size() > 1 && text[0] == 0 && text[1] != 0);
  if (little || big) {
    reader->encoding_ = little ? Encoding::kUtf16Little : Encoding::kUtf16Big;
    reader->undecoded_.swap(text);
    if (auto status = reader->DecodeUtf16(); !status.ok()) return status;
  }
  while (text.starts_with("\uFEFF")) text.erase(0, 3);
  return reader;
}

LineReader::~LineReader() { gzclose(file_); }

double LineReader::fraction() const {
  return size_ == 0 ? 0 : static_cast<double>(gzoffset(file_)) / static_cast<double>(size_);
}

absl::StatusOr<std::string_view> LineReader::Next() {
  for (size_t searched = 0;;) {
    const std::string_view rest = std::string_view(text_).substr(next_);
    size_t end = std::find_if(rest.begin() + searched, rest.end(),
                              [](char c) { return c == '\n' || c == '\r'; }) -
                 rest.begin();
    // What follows a CR may not have been read yet.
    if (end + 1 < rest.size() || ended_) {
      end = std::min(end + (rest.substr(end, 2) == "\r\n" ? 2 : 1), rest.size());
      next_ += end;
      return rest.substr(0, end);
    }
    if (rest.size() > kMaxLineBytes)
      return Invalid(name_, ": a line is over the limit of ", FormatBytes(kMaxLineBytes));
    searched = end;
    if (auto status = Fill(); !status.ok()) return status;
  }
}

absl::Status LineReader::Fill() {
  text_.erase(0, std::exchange(next_, 0));
  if (encoding_ == Encoding::kUtf8) return ReadMore(text_);
  const absl::Status status = ReadMore(undecoded_);
  return status.ok() ? DecodeUtf16() : status;
}

absl::Status LineReader::ReadMore(std::string& bytes) {
  const size_t before = bytes.size();
  bytes.resize(before + kBlockBytes);
  const int count = gzread(file_, &bytes[before], kBlockBytes);
  int error = Z_OK;
  gzerror(file_, &error);
  if (error == Z_ERRNO) return ErrnoError(name_);
  if (error != Z_OK)
    return Invalid(name_, ": its gzip data is ", error == Z_BUF_ERROR ? "cut short" : "damaged");
  bytes.resize(before + count);
  ended_ = count == 0;
  return absl::OkStatus();
}

absl::Status LineReader::DecodeUtf16() {
  const auto unit = [this](size_t at) {
    const size_t high = encoding_ == Encoding::kUtf16Little ? 1 : 0;
    return static_cast<uint32_t>(static_cast<uint8_t>(undecoded_[at + high]) << 8 |
                                 static_cast<uint8_t>(undecoded_[at + 1 - high]));
  };
  size_t at = 0;
  for (; at + 2 <= undecoded_.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 4 > undecoded_.size()) break;
    if (code >> 10 == 0x36 && unit(at + 2) >> 10 == 0x37)
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at += 2) & 0x3FF));
    if (code >> 11 == 0x1B) return Invalid(name_, ": it starts as UTF-16, but is not");
    AppendUtf8(code, text_);
  }
  undecoded_.erase(0, at);
  return ended_ && !undecoded_.empty()
             ? Invalid(name_, ": it is UTF-16, and ends inside a character")
             : absl::OkStatus();
}

}  // namespace sparch::score
