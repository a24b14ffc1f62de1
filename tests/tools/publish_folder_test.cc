#include "tools/model/publish_folder.h"

#include <fcntl.h>
#include <gtest/gtest.h>

#include <csignal>
#include <cstdio>
#include <set>

#include "base/file.h"
#include "tests/support/status.h"
#include "tests/support/temp_dir.h"

namespace {

// If set, this runs after each successful rename. The call fails with the errno that it returns.
std::function<int()> after_rename;

}  // namespace

// This replaces the C library's function in the test program.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): those names are reserved
extern "C" int rename(const char* from, const char* to) noexcept {
  if (renameat(AT_FDCWD, from, AT_FDCWD, to) != 0) return -1;
  errno = after_rename ? after_rename() : 0;
  return errno == 0 ? 0 : -1;
}

namespace sparch::test {
namespace {

using Names = std::set<std::string>;

absl::Status PublishFiles(const std::string& path, const Names& names, bool resumable = false) {
  const auto write = [&](const std::string& folder) {
    for (const std::string& name : names) Overwrite(std::filesystem::path(folder) / name, name);
    return absl::OkStatus();
  };
  return tools::PublishFolder(path, 0, write, resumable);
}

Names NamesIn(const std::string& folder) {
  Names names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.insert(entry.path().filename());
  return names;
}

void PublishUntilKilled(const std::string& path, bool resumable, int renames) {
  after_rename = [&] { return --renames == 0 ? raise(SIGKILL) : 0; };
  PublishFiles(path, {"a", "b", "model.pbtxt"}, resumable).IgnoreError();
}

TEST(PublishFolderDeathTest, WorksAgainAfterAKillBetweenTheMoves) {
  for (const bool resumable : {false, true}) {
    for (const int renames : {1, 2}) {
      const TempDir dir;
      EXPECT_EXIT(PublishUntilKilled(dir.path(), resumable, renames),
                  testing::KilledBySignal(SIGKILL), "");
      EXPECT_TRUE(IsOk(PublishFiles(dir.path(), {"model.pbtxt"}, resumable)));
      EXPECT_EQ(NamesIn(dir.path()),
                (resumable ? Names{"a", "b", "model.pbtxt"} : Names{"model.pbtxt"}));
    }
  }
}

TEST(PublishFolderDeathTest, NeverRemovesAWholeModelOrAFileOfTheUser) {
  for (const auto& [renames, kept] : {std::pair(3, "a"), std::pair(1, "notes")}) {
    const TempDir dir;
    EXPECT_EXIT(PublishUntilKilled(dir.path(), false, renames), testing::KilledBySignal(SIGKILL),
                "");
    if (renames == 1) Overwrite(dir.path() + "/notes", "");
    EXPECT_TRUE(absl::IsAlreadyExists(PublishFiles(dir.path(), {"model.pbtxt"})));
    EXPECT_TRUE(NamesIn(dir.path()).contains(kept));
  }
}

TEST(PublishFolder, LeavesARunningWriterAlone) {
  const TempDir dir;
  for (const std::string& path : {dir.path(), dir.path() + "/new"}) {
    EXPECT_TRUE(IsOk(tools::PublishFolder(path, 0, [&](const std::string& folder) {
      Overwrite(folder + "/model.pbtxt", "");
      EXPECT_TRUE(absl::IsAborted(PublishFiles(path, {"other", "model.pbtxt"})));
      return absl::OkStatus();
    })));
    EXPECT_EQ(NamesIn(path), Names{"model.pbtxt"});
  }
}

// NFS is simulated: each rename is made, and the call fails as it does when the reply is lost.
TEST(PublishFolder, ARenameThatReportsFailureAfterSucceedingCounts) {
  const TempDir dir;
  int lost = 0;
  after_rename = [&] {
    ++lost;
    return ENOENT;
  };
  for (const std::string& path : {dir.path(), dir.path() + "/new"}) {
    EXPECT_TRUE(IsOk(PublishFiles(path, {"a", "model.pbtxt"})));
    EXPECT_EQ(NamesIn(path), (Names{"a", "model.pbtxt"}));
  }
  after_rename = nullptr;
  EXPECT_EQ(lost, 3);
}

}  // namespace
}  // namespace sparch::test
