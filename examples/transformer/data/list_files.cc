#include "lockstep/examples/transformer/data/list_files.h"

#include <algorithm>
#include <system_error>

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
      if (!is_companion_file(path)) {
        files.push_back(path);
      } else if (const fs::path tokens = fs::path(path).replace_extension(".bin");
                 std::ranges::count(files, tokens) + std::ranges::count(pending, tokens) == 0) {
        files.push_back(tokens);
      }
    } else {
      fail("data file '", path.string(), "' is not a regular file; samples are read out of order");
    }
  }
  return files;
}

}  // namespace transformer
