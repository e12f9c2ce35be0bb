// Checks files and lists their tensors. Each rank opens only its share of the files, and tells the
// others. These are collective, within recoverable().

#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/loading/tensor_store.h"

namespace lockstep::internal {

struct Listing {
  std::vector<StoredTensor> tensors;
  // Small ones that every rank will want from every file: what add_per_rank saved.
  TensorStore::Values known;
};

Listing list_tensors(Runtime& runtime, const std::vector<std::filesystem::path>& files);

// Against their checksums: those of a checkpoint's files that `is_needed` accepts.
void check_files(Runtime& runtime, const std::filesystem::path& folder, const Manifest& manifest,
                 const std::function<bool(const std::filesystem::path&)>& is_needed);

// Checks all of a checkpoint, and lists it.
Listing check_and_list(Runtime& runtime, const std::filesystem::path& folder,
                       const Manifest& manifest);

// Not collective.
std::vector<std::filesystem::path> tensor_files_of(const std::filesystem::path& folder,
                                                   const Manifest& manifest);

}  // namespace lockstep::internal
