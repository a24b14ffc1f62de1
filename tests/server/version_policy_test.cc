// The rules of docs/versions.md, as a table of states and the action that follows each.
#include "server/models/version_policy.h"

#include <gtest/gtest.h>

#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace sparch::server {
namespace {

using std::chrono::seconds;
using v1::VersionStatus;

constexpr Time kNow(std::chrono::hours(1));

VersionState ParseVersion(std::span<const std::string> words) {
  const auto has = [&](const char* word) { return std::ranges::count(words, word) > 0; };
  VersionState version;
  if (!has("removed")) version.folder = "folder";
  if (has("ready") || has("stale")) version.loaded = std::make_shared<ServedModel>();
  if (has("ready")) version.state = VersionStatus::READY;
  if (has("loading")) version.state = VersionStatus::LOADING;
  if (has("failed")) version.state = VersionStatus::FAILED;
  if (has("failed")) version.error = absl::DataLossError("damaged");
  if (has("no_room")) version.state = VersionStatus::NO_ROOM;
  if (has("no_room")) version.error = absl::ResourceExhaustedError("full");
  if (has("often")) version.failures = 4;
  if (has("pinned")) version.command = VersionState::kPin;
  if (has("unloaded")) version.command = VersionState::kUnload;
  version.changed_at = kNow - seconds(has("changing") ? 9 : 10);
  version.retry_at = kNow + seconds(has("due") ? 0 : 1);
  return version;
}

// Parses a list such as "m2, m1 ready pinned, draining". A version with no words is WAITING, and
// its files have just settled. A "stale" one is loaded from files that have changed since.
Snapshot ParseSnapshot(const std::string& text) {
  Snapshot snapshot{.keep_versions = 2};
  for (const auto& item : absl::StrSplit(text, ", ")) {
    const std::vector<std::string> words = absl::StrSplit(item, ' ');
    if (item == "draining") {
      snapshot.draining = true;
    } else if (item == "another loads") {
      snapshot.loading = true;
    } else if (item == "m disabled") {
      snapshot.models["m"].disabled = true;
    } else {
      snapshot.models[words[0].substr(0, 1)].versions[std::stoll(words[0].substr(1))] =
          ParseVersion(words);
    }
  }
  return snapshot;
}

std::string ActionText(const Action& action) {
  constexpr std::array kKinds = {
      "check", "open", "verify shareable", "verify", "wait", "evict", "refuse", "load", "unload"};
  return Cat(kKinds.at(action.kind), " ", action.model, action.version);
}

struct Row {
  std::string snapshot;
  int64_t version;  // The version of model "m" that the pass is visiting.
  Pass::Step step;
  std::string action;
  size_t keep = 2;
};

void ExpectActions(std::initializer_list<Row> rows) {
  for (const Row& row : rows) {
    const std::optional<Action> action = NextAction(
        ParseSnapshot(row.snapshot), {"m", row.keep, row.version, row.step, seconds(10)}, kNow);
    EXPECT_EQ(action ? ActionText(*action) : "", row.action)
        << row.snapshot << ", at version " << row.version << " and step " << int{row.step};
  }
}

TEST(VersionPolicy, VisitsTheNewestVersionsUntilEnoughAreLoaded) {
  ExpectActions({
      {"m10, m2, m1", 0, Pass::kDone, "check m10"},
      {"m3 ready, m2, m1", 3, Pass::kDone, "", 1},
      {"m3 ready, m2, m1", 3, Pass::kDone, "check m2"},
      {"m3 ready, m2 ready, m1", 2, Pass::kDone, ""},
      {"m3 ready, m2 failed, m1", 2, Pass::kDone, "check m1"},
      {"m3 no_room, m2, m1", 3, Pass::kDone, "check m2", 1},
      {"m3 ready, m2 no_room, m1", 2, Pass::kDone, ""},
      {"m3 ready, m2, m1 pinned", 3, Pass::kDone, "check m1", 1},
      {"m3 unloaded, m2 removed, m1", 0, Pass::kDone, "check m1"},
      {"m disabled, m2, m1", 0, Pass::kDone, ""},
      {"m disabled, m2, m1 pinned", 0, Pass::kDone, "check m1"},
  });
}

TEST(VersionPolicy, StartsALoadOnlyWhenItIsDue) {
  ExpectActions({
      {"m1", 1, Pass::kChecked, "open m1"},
      {"m1 stale", 1, Pass::kChecked, "open m1"},
      {"m1 changing", 1, Pass::kChecked, ""},
      {"m2 changing, m1", 2, Pass::kChecked, "check m1"},
      {"m1 ready", 1, Pass::kChecked, ""},
      {"m1 failed", 1, Pass::kChecked, ""},
      {"m1 failed due", 1, Pass::kChecked, "open m1"},
      {"m1 no_room", 1, Pass::kChecked, ""},
      {"m1 no_room due", 1, Pass::kChecked, "open m1"},
      {"m1", 1, Pass::kDone, ""},
  });
}

TEST(VersionPolicy, EvictsOnlyForAVerifiedVersionThatIsNeeded) {
  ExpectActions({
      {"m3 loading, m2 ready, m1 ready", 3, Pass::kFits, "load m3"},
      {"m3 loading, m2 ready, m1 ready", 3, Pass::kNeedsRoom, "verify m3"},
      {"m3 loading, m2 ready, m1 ready", 3, Pass::kVerified, "evict m1"},
      {"m3 loading, m2 ready, m1 ready, draining", 3, Pass::kNeedsRoom, "wait m3"},
      {"m3 loading, m2 ready, m1 ready, draining", 3, Pass::kVerified, "wait m3"},
      {"m3 loading, m2 ready, m1 ready", 3, Pass::kMayShare, "verify shareable m3"},
      {"m3 loading, m2 ready, m1 ready", 3, Pass::kTooLarge, "refuse m3"},
      {"m3 no_room due, m2 ready, m1 ready", 3, Pass::kVerified, "evict m1"},
      {"m3 no_room often due, m2 ready, m1 ready", 3, Pass::kVerified, "refuse m3"},
      {"m3 loading, m2 ready", 3, Pass::kNeedsRoom, "refuse m3"},
      {"m3 loading, m2 ready, m1 ready pinned", 3, Pass::kVerified, "refuse m3"},
      {"m3 failed due, m2 ready, m1 ready", 3, Pass::kNeedsRoom, "refuse m3"},
      {"m2 loading, m1 ready removed", 2, Pass::kVerified, "evict m1"},
      {"m2 ready unloaded, m1 loading", 1, Pass::kVerified, "evict m2"},
      {"m1 loading, n2 ready, n1 ready", 1, Pass::kVerified, "evict n1"},
      {"m1 loading, n1 ready removed", 1, Pass::kVerified, "refuse m1"},
      {"m2 ready, m1 loading, n2 ready, n1 ready", 1, Pass::kNeedsRoom, "refuse m1"},
      {"m3 ready, m2 ready, m1 loading pinned", 1, Pass::kVerified, "evict m2"},
  });
}

TEST(VersionPolicy, WaitsForAnotherLoadOnlyIfItNeedsItsRoom) {
  ExpectActions({
      {"m1 loading, another loads", 1, Pass::kFits, "load m1"},
      {"m1 loading, another loads", 1, Pass::kTooLarge, "refuse m1"},
      {"m1 loading, another loads", 1, Pass::kCrowded, "wait m1"},
      {"m1 loading, another loads", 1, Pass::kNeedsRoom, "wait m1"},
      {"m1 loading", 1, Pass::kCrowded, "refuse m1"},
      {"m3 loading, m2 ready, m1 ready, another loads", 3, Pass::kVerified, "evict m1"},
      {"m3 loading, m2 ready, m1 ready, another loads", 3, Pass::kCrowded, "wait m3"},
      {"m2 ready, m1 loading, another loads", 1, Pass::kCrowded, "refuse m1"},
      {"m1 failed due, another loads", 1, Pass::kCrowded, "refuse m1"},
  });
}

TEST(VersionPolicy, EvictsItsOwnModelsVersionsFirstAndTheOldestFirst) {
  const Snapshot snapshot = ParseSnapshot(
      "a2 ready, a1 ready, m4 loading, m3 ready removed, m2 ready, m1 ready, n2 ready, n1 ready");
  const std::string order =
      absl::StrJoin(AllowedEvictions(snapshot, {"m", 1, 4, Pass::kVerified}), ", ",
                    [](std::string* out, const Action& action) { *out += ActionText(action); });
  EXPECT_EQ(order, "evict m1, evict m2, evict m3, evict a1, evict n1");
}

TEST(VersionPolicy, UnloadsAVersionOnceItIsNotNeeded) {
  ExpectActions({
      {"m3 ready, m2 ready, m1 ready", 1, Pass::kDone, "unload m1"},
      {"m3 ready, m2 ready, m1 ready pinned", 1, Pass::kDone, ""},
      {"m2 ready, m1 ready", 2, Pass::kDone, "", 1},
      {"m2 ready removed, m1 ready", 1, Pass::kDone, "unload m2"},
      {"m2 changing, m1 ready removed", 2, Pass::kDone, ""},
      {"m2 failed, m1 ready removed", 2, Pass::kDone, ""},
      {"m1 ready removed", 0, Pass::kDone, "unload m1"},
      {"m2 ready unloaded, m1 ready", 1, Pass::kDone, "unload m2"},
      {"m2 ready unloaded, m1 changing", 1, Pass::kDone, ""},
      {"m2 ready unloaded, m1 failed", 1, Pass::kDone, "unload m2"},
      {"m disabled, m1 ready", 0, Pass::kDone, "unload m1"},
  });
}

TEST(VersionPolicy, RetryDelaysDoubleUpToALimit) {
  for (const auto& [failures, damaged, store_down] :
       {std::tuple(0, 60, 3), {1, 120, 6}, {4, 960, 48}, {6, 3840, 48}, {100, 3840, 48}}) {
    EXPECT_EQ(RetryDelay(absl::DataLossError(""), failures).count(), damaged);
    EXPECT_EQ(RetryDelay(absl::UnavailableError(""), failures).count(), store_down);
  }
}

}  // namespace
}  // namespace sparch::server
