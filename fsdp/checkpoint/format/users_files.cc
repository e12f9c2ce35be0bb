#include "lockstep/fsdp/checkpoint/format/users_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/offload/io/file.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

// Relative to it. A symbolic link is a file, and so is an empty folder.
std::vector<std::string> files_below(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    const bool has_files =
        fs::is_directory(entry->symlink_status(ignored)) && !fs::is_empty(entry->path(), ignored);
    if (!has_files) names.push_back(entry->path().lexically_relative(folder));
  }
  if (error) fail_io("list", folder, error.value());
  return names;
}

std::optional<Manifest> manifest_of(const fs::path& checkpoint) {
  try {
    return read_manifest(checkpoint / kManifestName);
  } catch (const Error&) {
    return std::nullopt;
  }
}

bool holds(const fs::path& path, const std::optional<Manifest>& manifest, const std::string& name) {
  if (!manifest || !manifest->files.contains(name)) return false;
  try {
    check_bytes(path, manifest->files.at(name), 0, manifest->files.at(name).bytes);
    return true;
  } catch (const DamagedFile&) {
    return false;
  }
}

// Tensor files are too large to read, and nobody edits them.
bool is_tensors_or_index(const std::string& name) {
  constexpr std::array kPatterns{"model.safetensors", "model-[0-9]*-of-[0-9]*.safetensors",
                                 "model.safetensors.index.json",
                                 "training/rank-[0-9]*.safetensors"};
  return std::ranges::any_of(
      kPatterns, [&](const char* each) { return fnmatch(each, name.c_str(), FNM_PATHNAME) == 0; });
}

bool is_ours(const fs::path& checkpoint, const std::optional<Manifest>& manifest,
             const std::string& name) {
  if (name == kManifestName || name == kStateFolder) return true;
  if (is_tensors_or_index(name)) return !manifest || manifest->files.contains(name);
  return holds(checkpoint / name, manifest, name);
}

}  // namespace

void move_users_files(const fs::path& checkpoint, const fs::path& heir) {
  const std::optional<Manifest> manifest = manifest_of(checkpoint);
  const std::optional<Manifest> heirs = manifest_of(heir);
  for (const std::string& name : files_below(checkpoint)) {
    if (is_ours(checkpoint, manifest, name)) continue;
    std::error_code error;
    const bool is_plain = fs::is_regular_file(fs::symlink_status(checkpoint / name, error));
    if (is_plain && holds(checkpoint / name, heirs, name)) continue;
    fs::path place = heir / name;
    // Beside the heir's own weights, transformers might prefer these.
    if (heirs && is_tensors_or_index(name)) place += ".kept";
    while (fs::exists(fs::symlink_status(place, error))) place += ".kept";
    make_folder(place.parent_path());
    rename_path(checkpoint / name, place);
  }
}

void copy_permissions(const fs::path& from, const fs::path& to) {
  for (const std::string& name : files_below(to)) {
    std::error_code ignored;
    const fs::file_status status = fs::symlink_status(from / name, ignored);
    if (fs::is_regular_file(status)) fs::permissions(to / name, status.permissions(), ignored);
  }
}

}  // namespace lockstep::internal
