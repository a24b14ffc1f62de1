#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "base/encoding.h"
#include "base/status.h"
#include "base/transfer_all.h"

namespace sparch {

absl::StatusOr<File> File::Open(const std::string& path) {
  const std::string name = Escape(path);
  File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK), name);
  struct stat info{};
  if (file.fd_ < 0 || fstat(file.fd_, &info) != 0) return ErrnoError(name);
  if (!S_ISREG(info.st_mode)) return Invalid(name, ": not a regular file");
  file.size_ = static_cast<uint64_t>(info.st_size);
  return file;
}

absl::StatusOr<File> File::Create(const std::string& path) {
  const std::string name = Escape(path);
  File file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666), name);
  if (file.fd_ < 0) return ErrnoError(name);
  return file;
}

absl::StatusOr<File> File::OpenFolder(const std::string& path) {
  const std::string name = Escape(path);
  File file(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC), name);
  if (file.fd_ < 0) return ErrnoError(name);
  return file;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

absl::Status File::ReadAt(uint64_t offset, std::span<std::byte> out) const {
  const ssize_t count = TransferAll(pread, fd_, offset, out);
  if (count < 0) return ErrnoError(path_);
  if (count == std::ssize(out)) return absl::OkStatus();
  return absl::DataLossError(
      Cat(path_, ": truncated at byte ", offset + static_cast<uint64_t>(count)));
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the file
absl::Status File::Append(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return ErrnoError(path_);
    bytes = bytes.subspan(static_cast<size_t>(count));
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const { return fsync(fd_) == 0 ? absl::OkStatus() : ErrnoError(path_); }

bool File::TryLock() const { return flock(fd_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

std::string FileSignature(const std::string& path) {
  struct stat info{};
  if (stat(path.c_str(), &info) != 0 && lstat(path.c_str(), &info) != 0) return "";
  // This leaves out st_ctime, because a new hard link to the file changes it.
  return Cat(info.st_size, " ", info.st_mode, " ", info.st_uid, " ", info.st_mtim.tv_sec, ".",
             info.st_mtim.tv_nsec, " ", info.st_ino);
}

absl::Status SyncFolder(const std::string& path) {
  const absl::StatusOr<File> folder = File::OpenFolder(path);
  return folder.ok() ? folder->Sync() : folder.status();
}

absl::StatusOr<std::string> ReadText(const std::string& path, size_t max_bytes) {
  const bool standard_input = path == "-";
  const std::string name = standard_input ? "standard input" : Escape(path);
  const std::unique_ptr<FILE, int (*)(FILE*)> opened(
      standard_input ? nullptr : std::fopen(path.c_str(), "rbe"), std::fclose);
  FILE* stream = standard_input ? stdin : opened.get();
  if (stream == nullptr) return ErrnoError(name);

  std::string text;
  std::array<char, 1 << 16> block{};
  while (std::feof(stream) == 0) {
    const size_t count = std::fread(block.data(), 1, block.size(), stream);
    if (std::ferror(stream) != 0) return ErrnoError(name);
    if (count > max_bytes - text.size()) {
      return Invalid(name, ": larger than the limit of ", FormatBytes(max_bytes));
    }
    text.append(block.data(), count);
  }
  if (Utf16Encoding(text) != nullptr)
    return Invalid(name, ": it is UTF-16 or UTF-32; save it as UTF-8");
  if (auto status = CheckNotBinary(text); !status.ok()) return At(status, name);
  text.erase(0, text.size() - SkipByteOrderMark(text).size());
  return text;
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  absl::StatusOr<std::string> token = ReadText(path, 1024);
  if (!token.ok()) return token;
  absl::StripAsciiWhitespace(&*token);
  if (!token->empty() && std::ranges::all_of(*token, absl::ascii_isgraph)) return token;
  return Invalid(Escape(path), ": a token must be one word of printable ASCII");
}

absl::Status WriteText(const std::string& path, std::string_view text) {
  absl::StatusOr<File> file = File::Create(path);
  absl::Status status = file.ok() ? file->Append(std::as_bytes(std::span(text))) : file.status();
  return status.ok() ? file->Sync() : status;
}

}  // namespace sparch
