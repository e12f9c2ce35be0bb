#include "lockstep/collectives/control/ballot.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/wire.h"

namespace lockstep::internal {
namespace {

constexpr std::size_t kPartiesShown = 16;

std::string describe(std::vector<Party> parties) {
  std::ranges::sort(parties, {}, [](const Party& party) { return party.ranks.list().front(); });
  std::string text;
  for (std::size_t i = 0; i < std::min(parties.size(), kPartiesShown); ++i) {
    const Party& party = parties[i];
    absl::StrAppend(&text, "\n  ", party.ranks.describe(), ": ", party.meeting.description,
                    party.site.empty() ? "" : " at ", party.site);
  }
  if (parties.size() > kPartiesShown) {
    absl::StrAppend(&text, "\n  and ", parties.size() - kPartiesShown, " more");
  }
  return text;
}

}  // namespace

Ballot merge(Ballot a, const Ballot& b) {
  if (b.request && (!a.request || *b.request < *a.request)) return b;
  if (a.request) return a;
  for (const Party& party : b.parties) {
    const auto same = std::ranges::find_if(a.parties, [&](const Party& other) {
      return other.stance == party.stance && other.meeting.matches(party.meeting) &&
             other.site == party.site;
    });
    if (same == a.parties.end()) {
      a.parties.push_back(party);
    } else {
      same->ranks.insert(party.ranks);
    }
  }
  a.last_arrival = std::max(a.last_arrival, b.last_arrival);
  std::vector<ParticipantId> released;
  std::ranges::set_intersection(a.released, b.released, std::back_inserter(released));
  a.released = std::move(released);
  for (const Spread& spread : b.spreads) {
    const auto place = std::ranges::lower_bound(a.spreads, spread.key, {}, &Spread::key);
    if (place == a.spreads.end() || place->key != spread.key) {
      a.spreads.insert(place, spread);
    } else {
      *place = {spread.key, std::min(place->least, spread.least),
                std::max(place->most, spread.most)};
    }
  }
  return a;
}

std::string encode_ballot(const Ballot& ballot) {
  if (ballot.request) return encode(true, *ballot.request);
  std::string bytes =
      encode(false, ballot.last_arrival, ballot.released, ballot.spreads, ballot.parties.size());
  for (const auto& [stance, meeting, site, ranks] : ballot.parties) {
    bytes += encode(stance, meeting.host, meeting.kind, meeting.arguments, meeting.description,
                    meeting.advice, meeting.needs_everyone, site, ranks.words);
  }
  return bytes;
}

Ballot decode_ballot(std::string_view bytes) {
  WireReader reader(bytes);
  if (reader.next<bool>()) return {.request = reader.next<Request>()};
  Ballot ballot;
  reader.read(ballot.last_arrival, ballot.released, ballot.spreads);
  for (auto count = reader.next<std::size_t>(); count > 0; --count) {
    auto& [stance, meeting, site, ranks] = ballot.parties.emplace_back();
    reader.read(stance, meeting.host, meeting.kind, meeting.arguments, meeting.description,
                meeting.advice, meeting.needs_everyone, site, ranks.words);
  }
  return ballot;
}

Verdict decide(const Ballot& ballot, bool inside_join) {
  Verdict verdict;
  bool exited = false;
  bool calls_differ = false;
  bool arguments_differ = false;
  for (const Party& party : ballot.parties) {
    exited |= party.stance == Stance::kExited;
    if (party.stance == Stance::kJoined) verdict.joined.insert(party.ranks);
    if (party.stance != Stance::kActive) continue;
    verdict.active.insert(party.ranks);
    if (!verdict.meeting) verdict.meeting = party.meeting;
    calls_differ |=
        party.meeting.host != verdict.meeting->host || party.meeting.kind != verdict.meeting->kind;
    arguments_differ |= !party.meeting.matches(*verdict.meeting);
  }

  if (calls_differ || (exited && (verdict.meeting || !verdict.joined.empty()))) {
    verdict.error = absl::StrCat(
        "ranks are at different collective calls:", describe(ballot.parties),
        inside_join ? "\nRanks that have not joined must make the same calls in the same order."
                    : "\nAll ranks must make the same calls in the same order. If ranks can run "
                      "out of data at different times, put the loop inside a "
                      "lockstep::Join.");
  } else if (arguments_differ) {
    verdict.error =
        "ranks make the same collective call with different arguments:" + describe(ballot.parties);
    if (inside_join && !verdict.meeting->advice.empty()) {
      verdict.error += "\n" + verdict.meeting->advice;
    }
  } else if (verdict.meeting && verdict.meeting->needs_everyone && !verdict.joined.empty()) {
    verdict.error = absl::StrCat("a rank that has joined cannot take part in this call:",
                                 describe(ballot.parties), "\nMake it outside the Join.");
  }
  return verdict;
}

}  // namespace lockstep::internal
