#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/timeline.h"
#include "lockstep/collectives/network/tree.h"

namespace lockstep::internal {

// Small collectives on host values, which never touch a device. Every call is collective, over
// joined ranks too, and throws a WorldError rather than wait past the time-out.
class Channel {
 public:
  using Merge = absl::FunctionRef<std::string(std::string_view, std::string_view)>;

  Channel(int size, TreeLinks links, Monitor& monitor, Timeline& timeline)
      : Channel(monitor.rank(), size, std::move(links), monitor, timeline) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  // Merges all ranks' values, always in the same order, and returns the result on every rank.
  // `purpose` completes "waiting for the other ranks at ...".
  std::string fold(std::string value, Merge merge, std::string_view purpose);

  std::vector<double> sum(const std::vector<double>& values, std::string_view purpose);
  // All ranks' values, one after another, but not by rank.
  std::string concatenate(std::string value, std::string_view purpose);

  // Returns one of the values that are not empty: rank 0's, if that is one.
  std::string any(std::string value, std::string_view purpose);
  void barrier(std::string_view purpose) { any("", purpose); }

  // The trips up and down the tree so far.
  std::int64_t folds() const { return folds_; }

 protected:
  Channel(int rank, int size, TreeLinks links, Monitor& monitor, Timeline& timeline);

 private:
  // Up and down the tree. A simulation has wires of its own.
  virtual std::string travel(std::string value, Merge merge, std::string_view purpose);
  void check(IoStatus status, const Link& link, std::string_view purpose);

  int rank_;
  int size_;
  TreeLinks links_;
  Monitor& monitor_;
  Timeline& timeline_;
  std::int64_t folds_ = 0;
};

}  // namespace lockstep::internal
