// The policy of the sequencer: what ranks post in a round, and what then runs. Merging is
// associative and commutative, so the outcome depends on neither the tree nor timing.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/collectives/control/rank_set.h"

namespace lockstep::internal {

// A model, an optimizer or the like. Numbered in order of creation, which is the same on all ranks.
using ParticipantId = std::uint32_t;

enum class Direction : std::uint32_t { kForward, kBackward };
enum class Action : std::uint32_t {
  kGather,               // A unit.
  kReduce,               // A flat's gradients.
  kReduceWithinReplica,  // The same, leaving the sum over replicas for later.
  kFetch,                // One parameter's master values.
};

// A collective that one rank needs and any other can serve. The fields are in order of precedence.
// The least request runs first, so ranks that are behind catch up and then share collectives.
struct Request {
  std::uint32_t backwards = 0;  // Since the last meeting. The sequencer fills it in.
  Direction direction = Direction::kForward;
  ParticipantId model = 0;
  std::uint32_t position = 0;  // Of the unit, counted in `direction`.
  Action action = Action::kGather;
  std::uint32_t subject = 0;  // What to gather or reduce, in the model's own numbering.

  auto operator<=>(const Request&) const = default;
  bool is_served_by(const Request& other) const {
    return model == other.model && action == other.action && subject == other.subject;
  }
};

// A call that all active ranks make together. Joined ranks adopt it from `arguments`.
struct Meeting {
  ParticipantId host = 0;
  std::uint32_t kind = 0;  // In the host's own numbering.
  std::string arguments{};
  std::string description{};    // For errors: the call with its arguments.
  std::string advice{};         // For errors: what to do if ranks differ in the arguments.
  bool needs_everyone = false;  // A joined rank cannot adopt it.

  bool matches(const Meeting& other) const {
    return host == other.host && kind == other.kind && arguments == other.arguments;
  }
};

enum class Stance : std::uint8_t {
  kActive,  // At `meeting`.
  kJoined,  // In Join::finish.
  kExited,  // Destroying its world.
};

// Ranks that wait at the same place.
struct Party {
  Stance stance = Stance::kActive;
  Meeting meeting{};
  std::string site{};
  RankSet ranks{};
};

// The round in which a rank began to wait. The greatest is the last joiner's.
struct Arrival {
  std::uint64_t round = 0;
  std::int64_t rank = 0;

  auto operator<=>(const Arrival&) const = default;
};

// The range of a value over the ranks that have it.
struct Spread {
  struct Key {
    std::uint64_t topic = 0;
    std::uint64_t index = 0;

    auto operator<=>(const Key&) const = default;
  };

  Key key;
  std::uint64_t least = 0;
  std::uint64_t most = 0;
};

// Either a request or, if no rank has one, everything else.
struct Ballot {
  std::optional<Request> request{};
  std::vector<Party> parties{};
  Arrival last_arrival{};
  std::vector<ParticipantId> released{};  // Ascending. No rank will use these again.
  std::vector<Spread> spreads{};
};

Ballot merge(Ballot a, const Ballot& b);
std::string encode_ballot(const Ballot& ballot);
Ballot decode_ballot(std::string_view bytes);

// What follows from a merged ballot that has no request.
struct Verdict {
  std::string error;               // Not empty if the ranks cannot go on together.
  std::optional<Meeting> meeting;  // None if no rank is active.
  RankSet active;
  RankSet joined;
};

Verdict decide(const Ballot& ballot, bool inside_join);

}  // namespace lockstep::internal
