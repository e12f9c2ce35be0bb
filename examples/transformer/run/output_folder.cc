#include "lockstep/examples/transformer/run/output_folder.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "lockstep/examples/transformer/run/from_rank_zero.h"
#include "lockstep/examples/transformer/run/run_record.h"
#include "lockstep/fsdp/checkpoint/checkpointer.h"
#include "lockstep/tools/transformer/fail.h"

namespace transformer {
namespace {

namespace fs = std::filesystem;

constexpr char kLockName[] = ".lock";
constexpr char kFinal[] = "final";
// A network file system may take this long to show another host's file.
constexpr std::chrono::seconds kLongestCacheDelay{60};
constexpr std::chrono::milliseconds kPause{100};

[[noreturn]] void fail_to_write(const fs::path& folder, const std::string& cause) {
  fail("cannot write to --output '", folder.string(), "': ", cause);
}

fs::path make_new_folder() {
  const std::string name =
      absl::FormatTime("run-%Y%m%d-%H%M%S", absl::Now(), absl::LocalTimeZone());
  for (int count = 1;; ++count) {
    fs::path folder = count == 1 ? name : absl::StrCat(name, "-", count);
    if (mkdir(folder.c_str(), ACCESSPERMS) == 0) return folder;
    if (errno != EEXIST) {
      fail("cannot make a folder for the model here: ", std::strerror(errno),
           ". Give --output, or --save=false");
    }
  }
}

void check_is_ours(const fs::path& folder, const std::optional<ResumePoint>& resumed) {
  const bool continues = resumed && is_same_place(resumed->newest / "..", folder);
  if (!continues && !lockstep::list_checkpoints(folder).empty()) {
    fail("--output '", folder.string(),
         "' holds another run's checkpoints: give it to --resume too, or choose another folder");
  }
  const fs::path last = folder / kFinal;
  if (std::error_code error;
      fs::is_symlink(last, error) ||
      (fs::exists(last, error) && !fs::is_empty(last, error) && !lockstep::is_checkpoint(last))) {
    fail("'", last.string(), "' is in the way of the last checkpoint");
  }
}

RunRecord record_if_whole(const fs::path& checkpoint) {
  try {
    return RunRecord::read(checkpoint);
  } catch (const lockstep::DamagedFile&) {
    return {};
  }
}

// Or the first save would fail, after all that training.
void check_is_shared(const fs::path& folder, int rank) {
  const auto deadline = std::chrono::steady_clock::now() + kLongestCacheDelay;
  for (std::error_code error; !fs::exists(folder / kLockName, error);) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail("rank ", rank, " cannot see '", folder.string(),
           "', which rank 0 made. Give an --output on storage that all share");
    }
    std::this_thread::sleep_for(kPause);
  }
}

}  // namespace

// The kernel gives the lock up when its process ends, however that happens.
class OutputFolder::Claim {
 public:
  explicit Claim(const fs::path& named)
      : folder_(named.empty() ? make_new_folder() : named), is_new_(named.empty()) {
    std::error_code error;
    is_new_ |= fs::create_directories(folder_, error);
    if (error) fail_to_write(folder_, error.message());
    const fs::path path = folder_ / kLockName;
    // A run that is just ending may remove the file that this one has opened.
    for (struct stat status{}; status.st_nlink == 0; fstat(fileno(lock_.get()), &status)) {
      lock_.reset(std::fopen(path.c_str(), "ae"));
      if (!lock_) fail_to_write(folder_, std::strerror(errno));
      if (flock(fileno(lock_.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        fail("--output '", folder_.string(), "' is in use by a run that is still going");
      }
    }
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {
    unlink((folder_ / kLockName).c_str());
    lock_.reset();
    if (is_new_) rmdir(folder_.c_str());  // Only if it is empty.
  }

  const fs::path& folder() const { return folder_; }

 private:
  fs::path folder_;
  bool is_new_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> lock_{nullptr, &std::fclose};
};

OutputFolder::OutputFolder(const lockstep::World& world, const fs::path& named,
                           const std::optional<ResumePoint>& resumed) {
  const std::vector<std::string> found = from_rank_zero(world, [&]() -> std::vector<std::string> {
    claim_ = std::make_unique<Claim>(named);
    check_is_ours(claim_->folder(), resumed);
    std::int64_t latest = 0;
    for (const fs::path& checkpoint : lockstep::list_checkpoints(claim_->folder())) {
      latest = std::max(latest, record_if_whole(checkpoint).position.step);
    }
    return {claim_->folder(), absl::StrCat(latest),
            record_if_whole(claim_->folder() / kFinal).text()};
  });
  path_ = found[0];
  latest_step_ = std::stoll(found[1]);
  const RunRecord last = RunRecord::parse(found[2]);
  final_step_ = last.position.step;
  final_is_merged_ = last.is_merged;
  check_is_shared(path_, world.rank());
  world.barrier();  // Rank 0 takes the file away if it fails.
}

OutputFolder::OutputFolder(OutputFolder&& other) noexcept = default;
OutputFolder::~OutputFolder() = default;

fs::path OutputFolder::final_for(std::int64_t step) const {
  return path_ / (final_step_ > step ? absl::StrCat(kFinal, "-", step) : kFinal);
}

}  // namespace transformer
