#include "lockstep/examples/transformer/data/list_files.h"

#include <algorithm>
#include <system_error>

#include <set>
#include <utility>
#include "lockstep/examples/transformer/data/token_file.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

std::vector<fs::path> visible_entries(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator listing(folder, error);
  if (error) fail("cannot read data folder '", folder.string(), "': ", error.message());
  std::vector<fs::path> entries;
  for (const fs::directory_entry& entry : listing) {
    const bool is_checkpoint = fs::exists(entry.path() / "training/manifest.json", error);
    if (!is_checkpoint && !entry.path().filename().string().starts_with('.')) {
      entries.push_back(entry.path());
    }
  }
  std::ranges::sort(entries);
  return entries;
}

// An index or a mask stands for its tokens, unless those are listed.
std::vector<fs::path> without_companions(std::vector<fs::path> found) {
  std::set<fs::path> listed(found.begin(), found.end());
  std::vector<fs::path> files;
  for (fs::path& path : found) {
    if (!is_companion_file(path) || listed.insert(path.replace_extension(".bin")).second)
      files.push_back(std::move(path));
  }
  return files;
}

}  // namespace

std::vector<fs::path> list_files(const std::vector<std::string>& paths) {
  std::vector<fs::path> files;
  std::vector<fs::path> pending(paths.rbegin(), paths.rend());
  while (!pending.empty()) {
    const fs::path path = pending.back();
    pending.pop_back();
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (error) fail("cannot read data file '", path.string(), "': ", error.message());
    if (fs::is_directory(status)) {
      const std::vector<fs::path> entries = visible_entries(path);
      pending.insert(pending.end(), entries.rbegin(), entries.rend());
    } else if (fs::is_regular_file(status)) {
      files.push_back(path);
    } else {
      fail("data file '", path.string(), "' is not a regular file; samples are read out of order");
    }
  }
  return without_companions(std::move(files));
}

}  // namespace transformer
