#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/mutex.h"
#include "lockstep/collectives/network/tree.h"

namespace lockstep::internal {

// Checks that the ranks of a team take one path. Their collectives skip the vote, so a rank that
// strays would hang the others or hand them wrong data. Each step along the path goes to a thread,
// which compares it with the teammates' and fails the world with the first that differs.
class TeamWatch {
 public:
  // `links` connect `ranks`, which include this one.
  TeamWatch(const std::vector<int>& ranks, TreeLinks links, Monitor& monitor);
  TeamWatch(const TeamWatch&) = delete;
  TeamWatch& operator=(const TeamWatch&) = delete;
  ~TeamWatch();

  // Never waits for a teammate. `identity` is compared, and `description` is shown.
  void note(std::string_view identity, std::string description);

  // The thread may lag, so meetings check too: over all ranks these add up to zero, unless some
  // team's paths differ.
  std::uint64_t imbalance() const { return share_ * hash_; }

 private:
  struct Step {
    std::uint64_t hash;  // Of the path up to here.
    std::string description;
  };

  std::optional<Step> next_step();
  // Returns false once there is nothing more to watch.
  bool compare(const Step& mine);

  const TreeLinks links_;
  Monitor& monitor_;
  const std::uint64_t share_;
  std::uint64_t hash_;
  FileDescriptor stop_fd_;

  Mutex mutex_;
  std::condition_variable has_news_;
  std::deque<Step> steps_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace lockstep::internal
