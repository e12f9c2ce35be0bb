#include "lockstep/collectives/control/team_watch.h"

#include <c10/util/hash.h>
#include <sys/eventfd.h>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {

TeamWatch::TeamWatch(const std::vector<int>& ranks, TreeLinks links, Monitor& monitor)
    : links_(std::move(links)),
      monitor_(monitor),
      share_(monitor.rank() == ranks.front() ? 1 - ranks.size() : 1),
      hash_(std::hash<std::string>()(encode(ranks))),
      stop_fd_(eventfd(0, EFD_CLOEXEC)) {
  if (stop_fd_.get() < 0) throw Error("cannot create an eventfd: too many open files");
  thread_ = std::thread([this] {
    for (std::optional<Step> step = next_step(); step && compare(*step);) step = next_step();
  });
}

TeamWatch::~TeamWatch() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  has_news_.notify_one();
  eventfd_write(stop_fd_.get(), 1);
  thread_.join();
}

void TeamWatch::note(std::string_view identity, std::string description) {
  hash_ = c10::hash_combine(hash_, std::hash<std::string_view>()(identity));
  {
    const MutexLock lock(mutex_);
    steps_.push_back({hash_, std::move(description)});
  }
  has_news_.notify_one();
}

std::optional<TeamWatch::Step> TeamWatch::next_step() {
  MutexLock lock(mutex_);
  while (!stopping_ && steps_.empty()) lock.wait(has_news_);
  if (stopping_) return std::nullopt;
  Step step = std::move(steps_.front());
  steps_.pop_front();
  return step;
}

// A teammate that is lost or late is the monitor's to report.
bool TeamWatch::compare(const Step& mine) {
  const Deadline never = Deadline::max();
  for (const Link& child : links_.children) {
    std::string message;
    if (child.socket.receive(message, never, stop_fd_.get()) != IoStatus::kOk) return false;
    Step theirs{};
    WireReader(message).read(theirs.hash, theirs.description);
    if (theirs.hash == mine.hash) continue;
    monitor_.fail(absl::StrCat("the ranks of a team took different paths:\n  rank ",
                               monitor_.rank(), ": ", mine.description, "\n  rank ", child.rank,
                               ": ", theirs.description,
                               "\nRanks that share a batch must run the same operators on the same "
                               "shapes, and join together."));
    return false;
  }
  return !links_.parent || links_.parent->socket.send(encode(mine.hash, mine.description), never,
                                                      stop_fd_.get()) == IoStatus::kOk;
}

}  // namespace lockstep::internal
