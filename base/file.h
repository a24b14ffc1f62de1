#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>

#include "absl/status/statusor.h"

namespace sparch {

// An open file. Errors start with its path. Const methods are thread-safe.
class File {
 public:
  // Refuses anything but a regular file, so it never blocks on a pipe.
  static absl::StatusOr<File> Open(const std::string& path);
  // Fails if `path` exists.
  static absl::StatusOr<File> Create(const std::string& path);

  // Opens a folder, on which only Sync and TryLock work.
  static absl::StatusOr<File> OpenFolder(const std::string& path);

  File(File&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)), size_(other.size_) {}
  File& operator=(File&&) = delete;
  ~File();

  const std::string& path() const { return path_; }
  // Returns the size that the file had when it was opened.
  uint64_t size() const { return size_; }

  // Fills all of `out`, or fails.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> out) const;
  absl::Status Append(std::span<const std::byte> bytes);
  // Waits until what was appended is on the disk.
  absl::Status Sync() const;
  // Returns false if another process holds the lock. The lock lasts until the file is closed.
  bool TryLock() const;

 private:
  File(int fd, std::string path) : fd_(fd), path_(std::move(path)) {}

  int fd_;
  std::string path_;
  uint64_t size_ = 0;
};

// Reads a UTF-8 text file or pipe, without its byte-order mark; "-" is standard input. Refuses
// more than `max_bytes`, and says so if the file is UTF-16 or binary.
absl::StatusOr<std::string> ReadText(const std::string& path, size_t max_bytes);

// Reads a secret for a request header. It must be one ASCII word; spaces around it are dropped.
absl::StatusOr<std::string> ReadToken(const std::string& path);

// Returns text that changes when the file is replaced or written, or "" if there is no such file.
std::string FileSignature(const std::string& path);

// Waits until the names in a folder are on the disk.
absl::Status SyncFolder(const std::string& path);

// Writes a new file and syncs it to the disk. Fails if `path` exists.
absl::Status WriteText(const std::string& path, std::string_view text);

}  // namespace sparch
