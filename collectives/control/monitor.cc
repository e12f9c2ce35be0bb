#include "lockstep/collectives/control/monitor.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "lockstep/collectives/control/progress.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kHeartbeatInterval{250};
// Silence that makes a neighbour a suspect once some rank has timed out.
constexpr milliseconds kSuspiciousSilence{1500};
// How long answers to a probe, or news of a symptom's cause, may take.
constexpr milliseconds kNewsTime{2500};
constexpr milliseconds kProvisionalTime{1000};
// Signals are tiny, so only a frozen neighbour can make one take this long.
constexpr milliseconds kSignalTime{1000};
constexpr std::size_t kHistoryLength = 6;
constexpr std::size_t kMaxReasonBytes = 16 << 10;

FileDescriptor open_event() {
  FileDescriptor fd(eventfd(0, EFD_CLOEXEC));
  if (fd.get() < 0) throw Error("cannot create an eventfd: too many open files");
  return fd;
}

std::string frozen(int rank) {
  return absl::StrCat("rank ", rank,
                      " does not respond: it is frozen, or cut off from the network");
}

}  // namespace

std::string describe(milliseconds duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

Monitor::Monitor(int rank, TreeLinks links, milliseconds timeout)
    : rank_(rank), timeout_(timeout), failure_fd_(open_event()), stop_fd_(open_event()) {
  if (links.parent) neighbours_.push_back({std::move(*links.parent)});
  for (Link& child : links.children) neighbours_.push_back({std::move(child)});
  if (!neighbours_.empty()) thread_ = std::thread(&Monitor::watch, this);
}

Monitor::~Monitor() {
  eventfd_write(stop_fd_.get(), 1);
  if (thread_.joinable()) thread_.join();
  const MutexLock lock(mutex_);
  publish_provisional();
  spread(Signal::kGoodbye, "");
}

std::optional<std::string> Monitor::unreported_failure() const {
  const MutexLock lock(mutex_);
  return failed() && !reported_ ? std::optional(reason_) : std::nullopt;
}

void Monitor::fail(const std::string& reason) { record_failure(reason, nullptr, false); }

void Monitor::raise(const std::string& reason) {
  fail(reason);
  throw_failure();
}

void Monitor::fail_provisionally(const std::string& reason) {
  record_failure(reason, nullptr, true);
}

void Monitor::fail_with_symptom(const std::string& symptom) {
  wait_for_failure(kNewsTime);
  if (!failed()) fail(symptom);
}

void Monitor::fail_with_suspects(std::string reason) {
  {
    const MutexLock lock(mutex_);
    start_probe(nullptr);
  }
  wait_for_failure(kNewsTime);
  {
    const MutexLock lock(mutex_);
    if (!suspects_.empty()) absl::StrAppend(&reason, ": ", absl::StrJoin(suspects_, "; "));
  }
  fail(reason);
}

void Monitor::raise_timeout(const std::string& waiting_for) {
  fail_with_suspects(
      absl::StrCat("timed out after ", describe(timeout_), " waiting for ", waiting_for));
  throw_failure();
}

void Monitor::on_failure(std::function<void()> wake) {
  const MutexLock lock(wakers_mutex_);
  if (failed()) {
    wake();
  } else {
    wakers_.push_back(std::move(wake));
  }
}

void Monitor::stop_waking() {
  const MutexLock lock(wakers_mutex_);
  wakers_.clear();
}

void Monitor::note(std::string operation) {
  report_progress();
  const MutexLock lock(mutex_);
  if (history_.size() == kHistoryLength) history_.pop_front();
  history_.push_back(std::move(operation));
}

void Monitor::watch() {
  std::vector<pollfd> fds;
  for (Deadline last_tick = Clock::now();;) {
    fds.clear();
    for (const Neighbour& neighbour : neighbours_) {
      fds.push_back({neighbour.open ? neighbour.link.socket.fd() : -1, POLLIN, 0});
    }
    fds.push_back({stop_fd_.get(), POLLIN, 0});
    poll(fds.data(), fds.size(), static_cast<int>(kHeartbeatInterval.count() / 2));
    if (fds.back().revents != 0) return;
    for (std::size_t i = 0; i < neighbours_.size(); ++i) {
      if (fds[i].revents != 0) listen_to(neighbours_[i]);
    }
    if (const Deadline now = Clock::now(); now - last_tick >= kHeartbeatInterval) {
      // Time in which this process was itself suspended is not the neighbours' silence.
      tick(std::min<Clock::duration>(now - last_tick, 4 * kHeartbeatInterval));
      last_tick = now;
    }
  }
}

void Monitor::listen_to(Neighbour& neighbour) {
  std::string message;
  if (neighbour.link.socket.receive(message, Clock::now() + kSignalTime) != IoStatus::kOk ||
      message.empty()) {
    neighbour.open = false;
    if (failed()) return;
    fail(absl::StrCat("rank ", neighbour.link.rank,
                      " is gone: it was killed, crashed, or exited without destroying its World"));
    return;
  }
  neighbour.silence = {};
  const auto signal = static_cast<Signal>(message.front());
  const std::string text = message.substr(1);
  if (signal == Signal::kGoodbye) neighbour.open = false;
  if (signal == Signal::kFailure) record_failure(text, &neighbour, false);
  const MutexLock lock(mutex_);
  if (signal == Signal::kProbe) start_probe(&neighbour);
  if (signal == Signal::kSuspect) add_suspect(text, &neighbour);
}

void Monitor::tick(Clock::duration elapsed) {
  for (Neighbour& neighbour : neighbours_) {
    if (!neighbour.open || failed()) continue;
    neighbour.silence += elapsed;
    if (neighbour.silence > timeout_ + kSuspiciousSilence) {
      fail(absl::StrCat("timed out after ", describe(timeout_), ": ", frozen(neighbour.link.rank)));
    }
    const MutexLock lock(mutex_);
    if (probing_ && neighbour.silence > kSuspiciousSilence)
      add_suspect(frozen(neighbour.link.rank));
  }
  const MutexLock lock(mutex_);
  if (provisional_until_ && Clock::now() > *provisional_until_) publish_provisional();
  if (failed()) return;
  spread(Signal::kHeartbeat, "");
  // Another host may be saving, and this wait has a time-out of its own.
  if (waiting_ > 0) report_progress();
}

void Monitor::record_failure(const std::string& reason, const Neighbour* source, bool provisional) {
  {
    const MutexLock lock(mutex_);
    const bool improves = provisional_until_ && !provisional;
    if (failed() && !improves) return;
    reason_ = reason.substr(0, kMaxReasonBytes);
    provisional_until_.reset();
    if (provisional) {
      provisional_until_ = Clock::now() + kProvisionalTime;
    } else {
      spread(Signal::kFailure, reason_, source);
    }
    failed_.store(true, std::memory_order_release);
  }
  failure_recorded_.notify_all();
  eventfd_write(failure_fd_.get(), 1);
  const MutexLock lock(wakers_mutex_);
  for (const auto& wake : std::exchange(wakers_, {})) wake();
}

void Monitor::wait_for_failure(Clock::duration patience) {
  if (neighbours_.empty()) return;
  MutexLock lock(mutex_);
  const Deadline deadline = Clock::now() + patience;
  while (!failed() && lock.wait_until(failure_recorded_, deadline)) {
  }
}

void Monitor::throw_failure() const {
  if (Unheard::depth == 0) mark_reported();
  MutexLock lock(mutex_);
  std::string message = reason_;
  if (!history_.empty()) {
    absl::StrAppend(&message, "\nThe last operations here, oldest first:\n  ",
                    absl::StrJoin(history_, "\n  "));
  }
  lock.unlock();  // If nothing catches the error, no destructor runs.
  throw WorldError(std::move(message));
}

void Monitor::spread(Signal signal, const std::string& text, const Neighbour* source) {
  const std::string message = encode(signal) + text;
  for (const Neighbour& neighbour : neighbours_) {
    // A neighbour that cannot be written to is noticed by reading from it.
    if (&neighbour != source) neighbour.link.socket.send(message, Clock::now() + kSignalTime);
  }
}

void Monitor::start_probe(const Neighbour* source) {
  if (std::exchange(probing_, true)) return;
  spread(Signal::kProbe, "", source);
  if (waiting_ > 0) return;
  add_suspect(absl::StrCat("rank ", rank_, " is busy or stuck in its own code",
                           history_.empty() ? "" : " since " + history_.back()));
}

void Monitor::add_suspect(const std::string& text, const Neighbour* source) {
  if (suspects_.insert(text).second) spread(Signal::kSuspect, text, source);
}

void Monitor::publish_provisional() {
  if (std::exchange(provisional_until_, std::nullopt)) spread(Signal::kFailure, reason_);
}

}  // namespace lockstep::internal
