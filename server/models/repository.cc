#include "server/models/repository.h"

#include <sys/stat.h>

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {
namespace {

namespace fs = std::filesystem;

// Links in a model folder may lead in a circle.
constexpr int kMaxDepth = 4;

bool IsHidden(const fs::path& path) {
  return path.filename().native().starts_with('.') || path.filename() == "lost+found";
}

absl::StatusOr<std::vector<fs::path>> Subfolders(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    std::error_code gone;
    if (!IsHidden(*it) && it->is_directory(gone)) found.push_back(*it);
  }
  if (error) {
    return absl::Status(absl::ErrnoToStatusCode(error.value()),
                        Cat("cannot list ", Quote(folder.native()), ": ", error.message()));
  }
  std::ranges::sort(found);
  return found;
}

bool IsModelFolder(const fs::path& folder) {
  std::error_code error;
  return fs::exists(folder / kConfigFile, error);
}

void AddVersion(const fs::path& folder, const std::string& name, Listing& listing) {
  const std::string text = folder.filename();
  int64_t version = 0;
  std::string problem;
  if (!std::ranges::all_of(text, absl::ascii_isdigit) || !absl::SimpleAtoi(text, &version) ||
      version == 0) {
    if (IsModelFolder(folder)) problem = "a version's name is a whole number from 1";
  } else if (auto status = CheckName("model", name); !status.ok()) {
    problem = std::string(status.message());
  } else if (!listing.models[name].emplace(version, folder).second) {
    problem = Cat("another folder is also version ", version);
  }
  if (!problem.empty())
    listing.problems.push_back(Cat(Quote(folder.native()), " is ignored: ", problem));
}

}  // namespace

absl::StatusOr<Listing> ListRepository(const std::string& root) {
  const auto models = Subfolders(root);
  if (!models.ok()) return models.status();
  if (IsModelFolder(root)) {
    return Invalid(Quote(root),
                   " is a model folder, not a repository of <name>/<version>/ folders");
  }
  Listing listing;
  for (const fs::path& model : *models) {
    const auto versions = Subfolders(model);
    if (absl::IsNotFound(versions.status())) continue;
    if (absl::IsPermissionDenied(versions.status())) {
      listing.problems.emplace_back(versions.status().message());
      continue;
    }
    if (!versions.ok()) return versions.status();
    if (IsModelFolder(model)) {
      listing.problems.push_back(Cat(Quote(model.native()),
                                     " has a model's files: they belong in a "
                                     "folder named for their version, such as 1"));
    }
    for (const fs::path& folder : *versions) AddVersion(folder, model.filename(), listing);
  }
  return listing;
}

std::string FolderSignature(const std::string& folder) {
  std::vector<std::string> files;
  std::error_code error;
  fs::recursive_directory_iterator it(folder, fs::directory_options::follow_directory_symlink,
                                      error);
  for (; !error && it != end(it); it.increment(error)) {
    if (IsHidden(*it) || it.depth() == kMaxDepth) it.disable_recursion_pending();
    struct stat info{};
    if (IsHidden(*it) || stat(it->path().c_str(), &info) != 0 || S_ISDIR(info.st_mode)) continue;
    // Not the time of the last change of status, which a new hard link to the file moves.
    files.push_back(Cat(it->path().native(), " ", info.st_size, " ", info.st_mode, " ", info.st_uid,
                        " ", info.st_mtim.tv_sec, ".", info.st_mtim.tv_nsec, " ", info.st_ino));
  }
  std::ranges::sort(files);
  return absl::StrJoin(files, "\n");
}

}  // namespace sparch::server
