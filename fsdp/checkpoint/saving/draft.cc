#include "lockstep/fsdp/checkpoint/saving/draft.h"

#include <algorithm>
#include <chrono>
#include <system_error>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/consensus.h"
#include "lockstep/collectives/streams/single_threaded.h"
#include "lockstep/fsdp/checkpoint/contents.h"
#include "lockstep/fsdp/checkpoint/format/series.h"
#include "lockstep/fsdp/checkpoint/saving/paced_write.h"

namespace lockstep::internal {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kPollInterval{10};
// A network file system may take this long to show another host's file.
constexpr std::chrono::milliseconds kLongestCacheDelay{90'000};

fs::path receipt_path(const fs::path& folder, int rank) {
  return folder / kStateFolder / absl::StrCat(".receipt-", rank);
}

// It appears whole or not at all.
void write_whole(const fs::path& path, std::string_view bytes) {
  const fs::path unfinished = fs::path(path) += ".part";
  {
    const File file = File::create(unfinished);
    file.write(bytes, 0);
    file.sync();
  }
  rename_path(unfinished, path);
}

}  // namespace

Draft::Draft(Runtime& runtime, const fs::path& path, SaveOptions options, Kind kind)
    // "run/step-1/" names the same folder as "run/step-1".
    : path_(path.has_filename() ? path : path.parent_path()),
      folder_(draft_of(path_)),
      options_(std::move(options)),
      kind_(kind),
      rank_(runtime.rank()),
      ranks_(runtime.size()),
      monitor_(runtime.monitor()) {
  all_or_none(runtime, [&] {
    if (rank_ != 0) return;
    if (options_.keep_last()) clear_leftovers(path_);
    lock_ = start_draft(path_, options_.replace());
  });
}

Draft::~Draft() { abandoned_ = true; }

void Draft::append(const std::string& file, at::Tensor piece, bool should_be_finite) {
  if (options_.background()) {
    queued_.push_back({file, std::move(piece), should_be_finite});
  } else if (!failure_) {
    try {
      write({file, std::move(piece), should_be_finite});
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
  }
}

void Draft::close() {
  const auto policy = options_.background() ? std::launch::async : std::launch::deferred;
  writing_ = std::async(policy, [this] {
    if (failure_) std::rethrow_exception(failure_);
    if (options_.background()) stay_single_threaded();
    for (Piece& piece : queued_) write(std::exchange(piece, {}));
    write_receipt();
  });
  if (rank_ == 0) publishing_ = std::async(policy, [this] { publish(); });
}

void Draft::finish(Runtime& runtime) {
  absl::Cleanup on_failure = [&] { abandon(); };
  all_or_none(runtime, [&] { await_files(); });
  all_or_none(runtime, [&] { await_publication(/*all_written=*/true); });
  std::move(on_failure).Cancel();
}

void Draft::await_files() { writing_.get(); }

void Draft::await_publication(bool all_written) {
  const std::chrono::milliseconds timeout = monitor_.timeout();
  patience_ = Clock::now() + (all_written ? std::min(timeout / 2, kLongestCacheDelay) : timeout);
  if (publishing_.valid()) publishing_.get();
}

void Draft::abandon() noexcept {
  abandoned_ = true;
  publishing_ = {};
  try {
    if (rank_ == 0) remove_draft(path_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The next save tries again.
  }
}

void Draft::write(const Piece& piece) {
  const std::string& file = piece.file;
  if (piece.should_be_finite && !is_finite(piece.values)) note_not_finite();
  if (!receipt_.files.contains(file)) {
    if (open_) open_->sync();
    const fs::path path = folder_ / file;
    if (std::error_code error; !fs::exists(folder_, error)) {
      throw Error(absl::StrCat("rank ", rank_, " cannot see '", folder_.string(),
                               "', which rank 0 made. A checkpoint needs storage that all share"));
    }
    make_folder(path.parent_path());
    open_ = File::create(path);
    sync_folder(path.parent_path());
  }
  const std::span<char> memory = memory_of(piece.values);
  const std::string_view bytes(memory.data(), memory.size());
  FileRecord& record = receipt_.files[file];
  write_paced(*open_, bytes, record.bytes);
  record.extend(bytes);
}

void Draft::write_receipt() {
  if (open_) open_->sync();
  open_.reset();
  write_whole(receipt_path(folder_, rank_), manifest_text(receipt_));
}

Manifest Draft::collect_receipts() const {
  Manifest manifest{.ranks = ranks_};
  for (int rank = 0; rank < ranks_; ++rank) {
    const fs::path path = receipt_path(folder_, rank);
    for (std::error_code error; !fs::exists(path, error);) {
      if (abandoned_ || monitor_.failed() || Clock::now() > patience_.load()) {
        throw Error(absl::StrCat("cannot save '", path_.string(), "': the files of rank ", rank,
                                 " have not appeared"));
      }
      std::this_thread::sleep_for(kPollInterval);
    }
    Manifest receipt = read_manifest(path);
    manifest.files.merge(receipt.files);
    manifest.is_finite &= receipt.is_finite;
    remove_path(path);
  }
  return manifest;
}

void Draft::publish() {
  Manifest manifest = collect_receipts();
  for (const auto& [name, record] : manifest.files) check_size(folder_ / name, record);
  if (kind_ == Kind::kExport) {
    publish_export(path_, manifest.is_finite);
    return;
  }
  for (const FoundCheckpoint& other : checkpoints_in(path_.parent_path())) {
    manifest.serial = std::max(manifest.serial, other.serial.value_or(0));
  }
  ++manifest.serial;
  write_whole(folder_ / kManifestName, manifest_text(manifest));
  publish_draft(path_, manifest.is_finite);
  if (options_.keep_last()) prune_series(path_, *options_.keep_last());
}

}  // namespace lockstep::internal
