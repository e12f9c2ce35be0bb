#include "lockstep/collectives/control/timeline.h"

#include <exception>
#include <utility>

namespace lockstep::internal {
namespace {

// A device is never this far behind its host, so reading older stopwatches does not wait for it.
constexpr std::size_t kMaxUnread = 4096;

}  // namespace

Timeline::Scope::Scope(Timeline& timeline, int track, std::string_view label)
    : timeline_(timeline), track_(track), label_(label) {
  if (!(track == kWaits ? timeline.is_on() : timeline.traces())) return;
  const MutexLock lock(timeline.mutex_);
  if (timeline.is_on()) stopwatch_ = timeline.start_stopwatch_();
}

Timeline::Scope::~Scope() {
  if (!stopwatch_) return;
  try {
    stopwatch_->stop();
    const MutexLock lock(timeline_.mutex_);
    if (!timeline_.is_on()) return;
    timeline_.unread_.push_back(
        {track_, std::string(timeline_.traces() ? label_ : ""), std::move(stopwatch_)});
    timeline_.read_all_but(kMaxUnread);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, which its next use reports.
  }
}

void Timeline::start(StartStopwatch start_stopwatch, bool traces) {
  const MutexLock lock(mutex_);
  start_stopwatch_ = std::move(start_stopwatch);
  on_ = true;
  traces_ = traces;
}

void Timeline::stop() {
  const MutexLock lock(mutex_);
  on_ = false;
  traces_ = false;
  start_stopwatch_ = nullptr;
  unread_.clear();
  spans_ = std::vector<Span>();
  waiting_seconds_ = 0;
}

double Timeline::take_waiting_seconds() {
  const MutexLock lock(mutex_);
  read_all_but(0);
  return std::exchange(waiting_seconds_, 0);
}

double Timeline::poll_waiting_seconds() {
  const MutexLock lock(mutex_);
  while (!unread_.empty() && unread_.front().stopwatch->has_ended()) {
    read_all_but(unread_.size() - 1);
  }
  return std::exchange(waiting_seconds_, 0);
}

std::vector<Timeline::Span> Timeline::spans() {
  const MutexLock lock(mutex_);
  read_all_but(0);
  return spans_;
}

void Timeline::read_all_but(std::size_t latest) {
  for (; unread_.size() > latest; unread_.pop_front()) {
    Unread& next = unread_.front();
    const Interval time = next.stopwatch->read();
    if (next.track == kWaits) waiting_seconds_ += time.length;
    if (traces() && spans_.size() < kMaxSpans) {
      spans_.push_back({next.track, std::move(next.label), time});
    }
  }
}

}  // namespace lockstep::internal
