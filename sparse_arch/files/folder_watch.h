#pragma once

#include <set>
#include <string>

namespace sparch {

// Describes the config in a model folder, and the files that it names, without reading those.
struct FolderStamp {
  // Changes whenever a file is added, removed or written, or gets another mode or owner.
  std::string all;
  // These two leave out modes and owners. The second covers only the files of tables on SSD.
  std::string contents;
  std::string stores;
};

// Stamps one folder again and again. It parses the config only when that has changed.
class FolderWatch {
 public:
  FolderStamp Stamp(const std::string& folder);

 private:
  // Returns false if the config could not be read, so that another try may do better.
  bool ListFiles(const std::string& folder);

  std::string listed_for_;  // The signature of the config that these two lists are from.
  std::set<std::string> files_;
  std::set<std::string> stores_;
};

}  // namespace sparch
