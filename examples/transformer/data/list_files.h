#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace transformer {

/// Returns `paths` with each folder replaced by the files below it, sorted, and without hidden
/// files and folders or checkpoints. An index or mask stands for its `.bin`. Throws if any is
/// missing or is not a regular file.
std::vector<std::filesystem::path> list_files(const std::vector<std::string>& paths);

}  // namespace transformer
