// The policy of the sequencer: what ranks post in a round, and what then runs. Merging is
// associative and commutative, so the outcome depends on neither the tree nor timing.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <utility>
#include "lockstep/collectives/control/rank_set.h"
#include "lockstep/collectives/control/tally.h"
#include "lockstep/collectives/network/wire.h"

namespace lockstep::internal {

// A model, an optimizer or the like. Numbered in order of creation, which is the same on all ranks.
using ParticipantId = std::uint32_t;

// A collective that one rank needs and any other can serve. The least request runs first, so ranks
// that are behind catch up and then share collectives. The fields are in order of precedence, and
// all but `pass` mean what their owner likes.
struct Request {
  std::uint32_t pass = 0;  // The sequencer fills it in.
  std::uint32_t phase = 0;
  ParticipantId owner = 0;
  std::uint32_t position = 0;
  std::uint32_t action = 0;
  std::uint32_t subject = 0;

  auto operator<=>(const Request&) const = default;

  bool is_served_by(const Request& other) const {
    return owner == other.owner && action == other.action && subject == other.subject;
  }
};

// A call that all active ranks make together. Joined ranks adopt it from `arguments`.
struct Meeting {
  // `kind` is of an enumeration of the owner's. A WireReader gets the arguments back.
  template <typename Kind, typename... Arguments>
  static Meeting of(ParticipantId owner, Kind kind, std::string description,
                    const Arguments&... arguments) {
    return {owner, static_cast<std::uint32_t>(kind), encode(arguments...), std::move(description)};
  }

  bool is_same_call(const Meeting& other) const {
    return owner == other.owner && kind == other.kind && members == other.members;
  }
  bool matches(const Meeting& other) const {
    return is_same_call(other) && arguments == other.arguments;
  }
  bool concerns(int rank) const;

  ParticipantId owner = 0;
  std::uint32_t kind = 0;
  std::string arguments{};
  std::string description{};    // For errors: the call with its arguments.
  std::string advice{};         // For errors: what to do if ranks differ in the arguments.
  bool needs_everyone = false;  // A joined rank cannot adopt it.
  std::vector<int> members{};   // The ranks that it concerns. Empty for the whole world.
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
  Tally tally{};
};

// When a rank began to wait, counted in collectives. The greatest is the last joiner's.
struct Arrival {
  std::uint64_t time = 0;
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
  std::uint64_t agenda = 0;  // The one that all ranks expect, or 0. It comes with a request too.
  std::vector<Party> parties{};
  Arrival last_arrival{};
  std::vector<ParticipantId> released{};  // Ascending. No rank will use these again.
  std::vector<Spread> spreads{};
  std::uint64_t team_imbalance = 0;  // A sum of TeamWatch::imbalance().
  std::uint32_t unfinished = 0;      // Ranks, for Sequencer::serve_among.
};

Ballot merge(Ballot a, const Ballot& b);
std::string encode_ballot(const Ballot& ballot);
Ballot decode_ballot(std::string_view bytes);

// Who has come to a meeting, and what they have brought.
struct Attendance {
  RankSet active;
  Tally tally{};
  // No member has joined, and no participant has gone since the ranks made their tallies.
  bool is_tally_complete = true;
};

// What follows from a merged ballot that has no request.
struct Verdict {
  struct Ready {
    Meeting meeting;
    Attendance attendance;
  };

  std::string error;         // Not empty if the ranks cannot go on together.
  std::vector<Ready> ready;  // The meetings whose members have all come or joined.
  RankSet active;
  RankSet joined;
};

Verdict decide(const Ballot& ballot, bool inside_join);

}  // namespace lockstep::internal
