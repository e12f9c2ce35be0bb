#include "lockstep/fsdp/checkpoint/format/series.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <limits>
#include <string>
#include <system_error>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "lockstep/collectives/error.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"
#include "lockstep/fsdp/checkpoint/format/users_files.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

constexpr char kDraft[] = ".lockstep-draft";
constexpr char kDiscarded[] = ".lockstep-discarded";
// Not hidden, so that it is still found if its successor never arrives.
constexpr char kReplaced[] = ".lockstep-replaced";

fs::path hidden(const fs::path& path, const char* suffix) {
  return path.parent_path() / absl::StrCat(".", path.filename().string(), suffix);
}

std::string_view series_of(std::string_view name) {
  return name.substr(0, name.find_last_not_of("0123456789") + 1);
}

bool is_taken(const fs::path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code error;
  const fs::directory_iterator listing(folder.empty() ? "." : folder, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    fail_io("list", folder, error.value());
  }
  std::vector<fs::path> entries;
  for (const fs::directory_entry& entry : listing)
    entries.push_back(folder / entry.path().filename());
  return entries;
}

// A file system that has no locks gives none.
bool is_locked_by_another(const File& folder) {
  return flock(folder.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
}

bool is_being_written(const fs::path& draft) {
  std::error_code error;
  return fs::is_directory(draft, error) && is_locked_by_another({draft, O_RDONLY | O_DIRECTORY});
}

// Users' files get into a hidden folder only once it has a manifest.
void remove_hidden(const fs::path& folder, const fs::path& visible) {
  if (is_taken(folder / kManifestName)) move_users_files(folder, visible);
  remove_path(folder);
}

// It loses its name first, so that a kill leaves no half of a checkpoint.
void discard(const fs::path& path) {
  const fs::path doomed = hidden(path, kDiscarded);
  remove_hidden(doomed, path);
  rename_path(path, doomed);
  remove_hidden(doomed, path);
}

FoundCheckpoint examine(const fs::path& path) {
  try {
    const Manifest manifest = read_manifest(path / kManifestName);
    return {path, manifest.serial, manifest.is_finite};
  } catch (const Error&) {
    return {path, std::nullopt};  // Loading it will say what is wrong.
  }
}

bool has_all_files(const fs::path& path) {
  try {
    for (const auto& [name, record] : read_manifest(path / kManifestName).files)
      check_size(path / name, record);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

bool is_checkpoint(const fs::path& path) {
  return is_taken(path / kManifestName) || is_taken(path / kStateFolder / "rank-0.safetensors");
}

std::vector<FoundCheckpoint> checkpoints_in(const fs::path& folder) {
  std::vector<FoundCheckpoint> found;
  for (const fs::path& path : entries_of(folder)) {
    if (path.filename().string().starts_with('.') || !is_checkpoint(path)) continue;
    found.push_back(examine(path));
  }
  // Copies from several runs may share a serial. Then step-10 is newer than step-9.
  std::ranges::sort(found, std::greater(), [](const FoundCheckpoint& each) {
    return std::tuple(each.serial.value_or(std::numeric_limits<std::int64_t>::max()),
                      each.path.native().size(), each.path);
  });
  return found;
}

fs::path draft_of(const fs::path& path) { return hidden(path, kDraft); }

File start_draft(const fs::path& path, bool replace) {
  const std::string own_name = path.filename();
  if (own_name.empty() || own_name.starts_with('.')) {
    throw Error(absl::StrCat("cannot save to '", path.string(),
                             "': a checkpoint needs a name, and one without a leading dot"));
  }
  std::error_code error;
  if (fs::is_symlink(path, error)) {
    throw Error(absl::StrCat("cannot save to '", path.string(), "': it is a symbolic link"));
  }
  if (is_taken(path) && !(fs::is_directory(path, error) && fs::is_empty(path, error))) {
    if (!is_checkpoint(path) || !replace) {
      throw Error(absl::StrCat("cannot save to '", path.string(), "': it exists already",
                               is_checkpoint(path) ? ", and SaveOptions::replace is not set"
                                                   : ", and is no checkpoint"));
    }
  }
  const fs::path draft = draft_of(path);
  const std::string busy =
      absl::StrCat("cannot save to '", path.string(), "': another save to it is under way");
  if (is_being_written(draft)) throw Error(busy);
  remove_draft(path);
  make_folder(draft / kStateFolder);
  File lock(draft, O_RDONLY | O_DIRECTORY);
  if (is_locked_by_another(lock)) throw Error(busy);
  if (is_taken(path)) {
    fs::permissions(draft, fs::status(path, error).permissions() | fs::perms::owner_all, error);
  }
  return lock;
}

void remove_draft(const fs::path& path) { remove_hidden(draft_of(path), path); }

void clear_leftovers(const fs::path& path) {
  const std::string own_name = path.filename();
  for (const fs::path& entry : entries_of(path.parent_path())) {
    const std::string whole_name = entry.filename();
    std::string_view name = whole_name;
    if (absl::ConsumePrefix(&name, ".") &&
        (absl::ConsumeSuffix(&name, kDraft) || absl::ConsumeSuffix(&name, kDiscarded)) &&
        series_of(name) == series_of(own_name) && !is_being_written(entry)) {
      remove_hidden(entry, path.parent_path() / name);
    }
  }
}

void publish_draft(const fs::path& path, bool is_finite) {
  const fs::path draft = draft_of(path);
  const fs::path replaced = fs::path(path) += kReplaced;
  if (is_checkpoint(path)) {
    if (!is_finite && examine(path).is_finite) {
      throw Error(absl::StrCat("cannot save to '", path.string(),
                               "': the weights or their optimizer's ",
                               "state are not finite, and would replace ones that are"));
    }
    copy_permissions(path, draft);
    move_users_files(path, draft);
  }
  sync_folder(draft / kStateFolder);
  sync_folder(draft);
  if (!is_checkpoint(path)) {
    rename_path(draft, path);
  } else if (!exchange_paths(draft, path)) {
    if (is_taken(replaced)) discard(replaced);
    rename_path(path, replaced);
    rename_path(draft, path);
  }
  sync_folder(path.parent_path());
  remove_path(draft);
  if (is_taken(replaced)) discard(replaced);
}

void publish_export(const fs::path& path, bool is_finite) {
  if (!is_finite)
    throw Error(absl::StrCat("cannot save to '", path.string(),
                             "': some weights are not finite in that dtype"));
  const fs::path draft = draft_of(path);
  remove_path(draft / kStateFolder);
  sync_folder(draft);
  rename_path(draft, path);
  sync_folder(path.parent_path());
}

void prune_series(const fs::path& path, int keep) {
  int kept = 0;
  int kept_finite = 0;
  for (const auto& [other, serial, is_finite] : checkpoints_in(path.parent_path())) {
    std::error_code error;
    const bool in_series =
        serial && !fs::is_symlink(other, error) &&
        series_of(other.filename().native()) == series_of(path.filename().native());
    if (!in_series) continue;
    if ((is_finite ? kept_finite : kept) >= keep) {
      discard(other);
    } else if (has_all_files(other)) {
      ++kept;
      if (is_finite) ++kept_finite;
    }
  }
}

}  // namespace lockstep::internal
