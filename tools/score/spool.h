#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sparch::score {

// A job's unfinished output, in a hidden folder beside where it will be. One job at a time holds
// it. It stays after a crash, as it was when it was last saved. Not thread-safe.
class Spool {
 public:
  struct Progress {
    std::string job;  // one word, which differs for any other inputs, flags or model
    int64_t version = 0;
    uint64_t rows = 0;  // read, bad ones included
    uint64_t bad_rows = 0;
    uint64_t bytes = 0;
    uint64_t bad_bytes = 0;
  };

  static absl::StatusOr<std::unique_ptr<Spool>> Open(const std::string& output);

  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  // Removes the folder, unless there is something to resume.
  ~Spool();

  // At first that of an earlier job, if there was one.
  const Progress& progress() const { return progress_; }
  std::string data_path() const { return folder_ + "/data"; }

  // Goes on from the earlier job if it is the same, and otherwise from nothing. An empty `job` is
  // never the same, and never saved.
  absl::Status Begin(const std::string& job, int64_t version);
  absl::Status Append(uint64_t rows, std::string_view data, uint64_t bad_rows,
                      std::string_view bad_data);
  // `reached` is a progress that it has had. This one call may overlap an Append.
  absl::Status Save(const Progress& reached);
  // There is nothing worth resuming.
  void Abandon() { saved_ = false; }
  // Gives `finished`, a file in the folder, the output's name; and first the bad rows theirs, if
  // any.
  absl::Status Publish(const std::string& finished, const std::string& bad_rows);

 private:
  Spool(std::string output, std::string folder)
      : output_(std::move(output)), folder_(std::move(folder)) {}

  void ReadProgress();

  const std::string output_;
  const std::string folder_;
  int data_ = -1;
  int bad_ = -1;
  Progress progress_;
  bool saved_ = true;  // until it is known to be this job's folder
};

}  // namespace sparch::score
