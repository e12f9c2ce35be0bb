#include "lockstep/collectives/cuda/watchdog.h"

#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/abandon.h"
#include "lockstep/collectives/control/message.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
// NCCL asks that no call be in progress during an abort. One that takes this long needs it to end.
constexpr std::chrono::seconds kCallPatience{1};
constexpr std::chrono::seconds kAbortPatience{10};

// Returns whether the call returned before `give_up` said so, and rethrows what it threw.
bool returns(std::shared_ptr<Communicator> communicator, void (Communicator::*call)(),
             absl::FunctionRef<bool()> give_up) {
  auto result =
      call_or_abandon([call, kept = std::move(communicator)] { (*kept.*call)(); }, give_up);
  if (result) result->get();
  return result.has_value();
}

std::string describe_collective(const char* name, std::size_t bytes) {
  return absl::StrCat(name, " of ", bytes, " bytes");
}

}  // namespace

Watchdog::Watchdog(std::shared_ptr<Communicator> communicator, std::chrono::milliseconds timeout,
                   Monitor& monitor)
    : communicator_(std::move(communicator)), timeout_(timeout), monitor_(monitor) {
  complete("set-up", &Communicator::connect);
  if (monitor_.failed()) {
    abort_communicator();
    monitor_.check();
  }
  thread_ = std::thread(&Watchdog::watch, this);
}

Watchdog::~Watchdog() {
  // The other ranks would not join in a shutdown that an exception has brought about.
  stop(std::uncaught_exceptions() > exceptions_at_start_ ? State::kAborting : State::kShuttingDown);
  thread_.join();
}

void Watchdog::run(const char* name, const at::Tensor& tensor,
                   absl::FunctionRef<void(Communicator&)> call) {
  std::unique_lock calling(call_mutex_);
  monitor_.check();
  if (state_ != State::kWatching) throw Error("NCCL has been aborted");
  std::vector<Communicator::Marker> retired;
  {
    const MutexLock lock(pending_mutex_);
    retired.swap(retired_);
    pending_.push_back({name, tensor.nbytes(), Clock::now() + timeout_});
  }
  try {
    call(*communicator_);
    Communicator::Marker marker = communicator_->mark();
    const MutexLock lock(pending_mutex_);
    pending_.back().has_ended = std::move(marker);
  } catch (const std::exception& error) {
    calling.unlock();
    report_error(describe_collective(name, tensor.nbytes()), error);
  }
  monitor_.check();
}

void Watchdog::stop(State state) {
  {
    const MutexLock lock(state_mutex_);
    if (state_ == State::kWatching) state_ = state;
  }
  state_changed_.notify_all();
}

void Watchdog::watch() {
  const Monitor::Unheard unheard;
  while (state_ == State::kWatching && !monitor_.failed()) {
    inspect();
    MutexLock lock(state_mutex_);
    if (state_ == State::kWatching) lock.wait_until(state_changed_, Clock::now() + kPollInterval);
  }
  if (state_ == State::kShuttingDown && !monitor_.failed()) {
    complete("shutdown", &Communicator::shut_down);
    if (!monitor_.failed()) return;
  }
  abort_communicator();
}

void Watchdog::inspect() {
  std::string place = "communicator";
  bool late = false;
  bool is_slow = false;
  try {
    {
      const MutexLock lock(pending_mutex_);
      for (; !pending_.empty(); pending_.pop_front()) {
        Pending& oldest = pending_.front();
        if (!oldest.has_ended || !oldest.has_ended()) {
          place = describe_collective(oldest.name, oldest.bytes);
          late = Clock::now() > oldest.deadline;
          is_slow = Clock::now() > oldest.deadline - (timeout_ / 2);
          break;
        }
        retired_.push_back(std::move(oldest.has_ended));
      }
    }
    // This rank's host may be blocked in CUDA, and is then no suspect.
    if (!is_slow) waiting_.reset();
    if (is_slow && !waiting_) waiting_.emplace(monitor_);
    communicator_->check();
    if (late) report_timeout(place);
  } catch (const std::exception& error) {
    report_error(place, error);
  }
}

void Watchdog::complete(const char* name, void (Communicator::*call)()) {
  const Monitor::Waiting waiting(monitor_);
  const Deadline deadline = Clock::now() + timeout_;
  const auto give_up = [&] { return monitor_.failed() || Clock::now() > deadline; };
  try {
    if (!returns(communicator_, call, give_up)) report_timeout(name);
  } catch (const std::exception& error) {
    report_error(name, error);
  }
}

void Watchdog::abort_communicator() {
  const std::unique_lock calling(call_mutex_, kCallPatience);
  const Deadline deadline = Clock::now() + kAbortPatience;
  std::string problem = "it does not respond";
  try {
    if (returns(communicator_, &Communicator::abort, [&] { return Clock::now() > deadline; })) {
      return;
    }
  } catch (const std::exception& error) {
    problem = message_of(error);
  }
  // A thread that waits for the GPU may now never get to throw the world's failure.
  try {
    monitor_.check();
  } catch (const WorldError& failure) {
    absl::StrAppend(&problem, ". The world had failed: ", message_of(failure));
  }
  std::fprintf(stderr, "lockstep: rank %d cannot abort NCCL: %s\n", monitor_.rank(),
               problem.c_str());
}

void Watchdog::report_error(const std::string& place, const std::exception& error) {
  // Most of NCCL's errors are how the death of another rank looks from here.
  monitor_.fail_with_symptom(
      absl::StrCat("NCCL's ", place, " failed on rank ", monitor_.rank(), ": ", message_of(error)));
}

void Watchdog::report_timeout(const std::string& place) {
  monitor_.fail_with_suspects(absl::StrCat("NCCL's ", place, " timed out on rank ", monitor_.rank(),
                                           " after ", describe(timeout_),
                                           " (NCCL_DEBUG=INFO may show why)"));
}

}  // namespace lockstep::internal
