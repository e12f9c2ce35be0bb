// The policy of agreeing ahead. A *stretch* is what runs between two meetings, and its *agenda* is
// the list of its requests. A rank's *path* is the requests that it made itself. Once every rank
// has taken one path twice running, they agree on that stretch's agenda in its first round.
//
// The agenda then binds. A rank that leaves its path serves the rest, and only then votes, so no
// rank ever has to take back a collective that it has started.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "lockstep/collectives/control/ballot.h"

namespace lockstep::internal {

class Agenda {
 public:
  // For this rank's ballot, given what it wants: the fingerprint of the agenda that it expects, or
  // 0 if it expects none, or the stretch has begun.
  std::uint64_t expectation(const std::optional<Request>& wanted) const;
  // All ranks have expected the same.
  void bind();

  // What is bound to run next, if anything.
  std::optional<Request> next() const;
  // What this rank does with that one, given what it wants.
  enum class Role : std::uint8_t { kLaunches, kServesOnItsWay, kServesTheRest };
  Role role(const std::optional<Request>& wanted) const;

  // Every request that runs is noted, with this rank's own if it was that one's turn.
  void note(const Request& ran, const std::optional<Request>& own);
  // Ends a stretch. `occasion` stands for the meetings that end it, and tells it from the other
  // stretches of a step.
  void end_stretch(std::uint64_t occasion);
  // What has been learnt may name a participant that is gone.
  void forget() { known_.clear(); }

 private:
  struct Stretch {
    std::vector<Request> agenda;
    std::vector<Request> path;
    std::vector<std::size_t> turns;  // Of each request of the path, in the agenda.
  };

  struct Known {
    Stretch last;
    int repeats = 0;
    // A rank that keeps leaving its path makes all serve for nothing, and so grows slower to bind.
    int repeats_needed = 1;
  };

  std::map<std::uint64_t, Known> known_;  // By the occasions that come before the stretch.
  std::uint64_t occasions_ = 0;
  Stretch current_;
  std::optional<Stretch> bound_;
};

}  // namespace lockstep::internal
