#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace transformer {

/// Tells lists of files apart by their sizes and by blocks spread evenly over each, whatever their
/// names. It reads 4 MiB, or 8 KiB a file if that is more, so a small edit to a large file can go
/// unseen. Checkpoints store it, so it must never change.
std::uint64_t content_id(const std::vector<std::filesystem::path>& files);

}  // namespace transformer
