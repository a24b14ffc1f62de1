#include "server/models/repository.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "sparse_arch/files/config.h"
#include "sparse_arch/plan/plan.h"

namespace sparch::server {
namespace {

namespace fs = std::filesystem;

bool IsHidden(const fs::path& path) {
  return path.filename().native().starts_with('.') || path.filename() == "lost+found";
}

absl::StatusOr<std::vector<fs::path>> Subfolders(const fs::path& folder) {
  std::vector<fs::path> found;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    if (IsHidden(*it)) continue;
    // An entry is skipped only if it is surely not a folder. An error must not look like a removal.
    std::error_code problem;
    if (it->is_directory(problem) ||
        fs::status(it->path() / ".", problem).type() != fs::file_type::not_found)
      found.push_back(*it);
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
    listing.problems.insert(Cat(Quote(folder.native()), " is ignored: ", problem));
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
    if (!versions.ok()) {
      listing.problems.emplace(versions.status().message());
      listing.unreadable.insert(model.filename());
      continue;
    }
    if (IsModelFolder(model)) {
      listing.problems.insert(Cat(Quote(model.native()),
                                  " has a model's files: they belong in a "
                                  "folder named for their version, such as 1"));
    }
    for (const fs::path& folder : *versions) AddVersion(folder, model.filename(), listing);
  }
  return listing;
}

}  // namespace sparch::server
