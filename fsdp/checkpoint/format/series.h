// Checkpoints side by side in one folder. Those whose names differ only in a final number, such as
// step-100 and step-200, are a *series*. Names that start with a dot are unfinished business.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "lockstep/offload/io/file.h"

namespace lockstep::internal {

struct FoundCheckpoint {
  std::filesystem::path path;
  std::optional<std::int64_t> serial;  // None if its manifest cannot be read.
  bool is_finite = true;
};

bool is_checkpoint(const std::filesystem::path& path);
// Newest first, after those whose age is unknown.
std::vector<FoundCheckpoint> checkpoints_in(const std::filesystem::path& folder);

// Where the checkpoint `path` is put together.
std::filesystem::path draft_of(const std::filesystem::path& path);
// Makes an empty draft, which no other save touches while the result is open. Throws if `path` is
// taken, unless it is a checkpoint and may be replaced.
File start_draft(const std::filesystem::path& path, bool replace);
void remove_draft(const std::filesystem::path& path);
// Removes what killed saves of the series left.
void clear_leftovers(const std::filesystem::path& path);
// Gives the draft its name, durably. One that is not finite cannot replace one that is.
void publish_draft(const std::filesystem::path& path, bool is_finite);
// The same, for a draft that is to be no checkpoint. It must be finite.
void publish_export(const std::filesystem::path& path, bool is_finite);
// Removes all but the newest `keep` of the series. One that is visibly damaged does not count, and
// one that is not finite does not count against those that are.
void prune_series(const std::filesystem::path& path, int keep);

}  // namespace lockstep::internal
