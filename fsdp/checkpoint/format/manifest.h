// What makes a folder a whole checkpoint. docs/checkpoint-format.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

inline constexpr int kFormatVersion = 3;
inline constexpr char kStateFolder[] = "training";
inline constexpr char kManifestName[] = "training/manifest.json";
inline constexpr std::int64_t kChecksumBlockBytes = 4 << 20;

struct FileRecord {
  std::int64_t bytes = 0;
  std::vector<std::uint32_t> checksums{};  // CRC-32C, by block.

  // Counts the next bytes of the file.
  void extend(std::string_view more);
};

struct Manifest {
  std::int64_t serial = 0;  // Above that of every checkpoint that was beside it.
  std::int64_t ranks = 0;   // That saved it.
  std::map<std::string, FileRecord> files{};
  bool is_finite = true;  // Its weights and their optimizers' state.
};

std::string manifest_text(const Manifest& manifest);
// Throws a DamagedFile, or an Error if the format is newer than this release.
Manifest read_manifest(const std::filesystem::path& path);

// Throws a DamagedFile unless the file is there and has its size.
void check_size(const std::filesystem::path& path, const FileRecord& record);

// The same, and unless the blocks that hold bytes [begin, end) match their checksums.
void check_bytes(const std::filesystem::path& path, const FileRecord& record, std::int64_t begin,
                 std::int64_t end);

}  // namespace lockstep::internal
