// Looking at checkpoints without a world.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/safetensors.h"
#include "lockstep/fsdp/checkpoint/format/series.h"

namespace lockstep {

namespace fs = std::filesystem;

bool is_checkpoint(const fs::path& folder) { return internal::is_checkpoint(folder); }

std::vector<fs::path> list_checkpoints(const fs::path& parent) {
  std::vector<internal::FoundCheckpoint> found = internal::checkpoints_in(parent);
  std::ranges::stable_partition(found, &internal::FoundCheckpoint::is_finite);
  std::vector<fs::path> paths;
  for (const internal::FoundCheckpoint& each : found) paths.push_back(each.path);
  return paths;
}

std::optional<std::string> read_shared(const fs::path& folder, const std::string& name) {
  const internal::Manifest manifest = internal::read_manifest(folder / internal::kManifestName);
  for (const auto& [file, record] : manifest.files) {
    if (!file.starts_with(absl::StrCat(internal::kStateFolder, "/"))) continue;
    internal::check_size(folder / file, record);
    const std::vector<internal::StoredTensor> tensors =
        internal::read_safetensors_header(folder / file);
    if (tensors.empty()) continue;
    const auto header_end = std::ranges::min(tensors, {}, &internal::StoredTensor::offset).offset;
    internal::check_bytes(folder / file, record, 0, header_end);
    const auto found = std::ranges::find(tensors, "user/" + name, &internal::StoredTensor::name);
    if (found == tensors.end()) continue;
    internal::check_bytes(folder / file, record, found->offset, found->offset + found->bytes());
    return internal::File::open_to_read(folder / file).read(found->offset, found->bytes());
  }
  return std::nullopt;
}

}  // namespace lockstep
