// A checkpoint while it is being written. Each rank writes its own files and then a *receipt* with
// their checksums. Rank 0 waits for all receipts, writes the manifest and gives the folder its
// name. The receipts let that happen in the background, where ranks cannot hold a meeting.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <filesystem>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <cstdint>
#include "lockstep/collectives/runtime.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/fsdp/checkpoint/format/manifest.h"

namespace lockstep::internal {

// One rank's part.
class Draft {
 public:
  // An export has no manifest in the end, and so is no checkpoint.
  enum class Kind : std::uint8_t { kCheckpoint, kExport };

  // Collective, within recoverable().
  Draft(Runtime& runtime, const std::filesystem::path& path, SaveOptions options, Kind kind);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  // Adds a contiguous host tensor, which nobody else may change, to the end of a file. A file's
  // pieces must follow each other. A failure is kept for await_files(), so that the rank can go on
  // sending others their pieces.
  // If it `should_be_finite` and is not, the receipt says so.
  void append(const std::string& file, at::Tensor piece, bool should_be_finite = false);
  void note_not_finite() { receipt_.is_finite = false; }
  // There are no more pieces.
  void close();

  // Collective, within recoverable(). Does the next two, and abandons the draft if either fails.
  void finish(Runtime& runtime);
  // Throws if this rank's files could not be written.
  void await_files();
  // Throws if the folder could not be published. With `all_written`, every rank has got through
  // await_files(), so that a receipt that is late will not come.
  void await_publication(bool all_written);
  // Has rank 0 remove the draft, if it was not published.
  void abandon() noexcept;

 private:
  struct Piece {
    std::string file;
    at::Tensor values;
    bool should_be_finite = false;
  };

  void write(const Piece& piece);
  void write_receipt();
  void publish();
  Manifest collect_receipts() const;

  std::filesystem::path path_;
  std::filesystem::path folder_;
  std::optional<File> lock_;
  SaveOptions options_;
  Kind kind_;
  int rank_;
  int ranks_;
  const Monitor& monitor_;

  std::vector<Piece> queued_;
  std::optional<File> open_;
  Manifest receipt_;
  std::exception_ptr failure_;

  std::atomic<bool> abandoned_ = false;
  std::atomic<Deadline> patience_ = Deadline::max();
  std::future<void> writing_;
  std::future<void> publishing_;
};

}  // namespace lockstep::internal
