#include "lockstep/collectives/control/ballot.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/network/wire.h"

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

// The active ranks, by the meeting that they wait at.
std::vector<Verdict::Ready> meetings_of(const Ballot& ballot) {
  std::vector<Verdict::Ready> meetings;
  for (const Party& party : ballot.parties) {
    if (party.stance != Stance::kActive) continue;
    auto same = std::ranges::find_if(meetings, [&](const Verdict::Ready& other) {
      return other.meeting.matches(party.meeting);
    });
    if (same == meetings.end()) same = meetings.insert(same, {party.meeting, {}});
    same->attendance.active.insert(party.ranks);
    same->attendance.tally.add(party.tally);
  }
  return meetings;
}

std::string explain_standstill(const Ballot& ballot, const std::vector<Verdict::Ready>& meetings,
                               bool has_exited, bool inside_join) {
  const auto is_like_first = [&](const Verdict::Ready& each) {
    return each.meeting.is_same_call(meetings.front().meeting);
  };
  if (!has_exited && meetings.size() > 1 && std::ranges::all_of(meetings, is_like_first)) {
    const std::string& advice = meetings.front().meeting.advice;
    return absl::StrCat(
        "ranks make the same collective call with different arguments:", describe(ballot.parties),
        inside_join && !advice.empty() ? "\n" + advice : "");
  }
  const bool has_group = std::ranges::any_of(
      meetings, [](const Verdict::Ready& each) { return !each.meeting.members.empty(); });
  return absl::StrCat(
      "ranks are at different collective calls:", describe(ballot.parties),
      inside_join ? "\nRanks that have not joined must make the same calls in the same order."
                  : "\nAll ranks must make the same calls in the same order. If ranks can run "
                    "out of data at different times, put the loop inside a lockstep::Join.",
      has_group ? "\nA group's call waits for all of its ranks, and a send for its receive. To "
                  "pass tensors round a ring, use all_to_all."
                : "");
}

}  // namespace

bool Meeting::concerns(int rank) const {
  return members.empty() || std::ranges::count(members, rank) > 0;
}

Ballot merge(Ballot a, const Ballot& b) {
  if (a.agenda != b.agenda) a.agenda = 0;
  if (b.request && (!a.request || *b.request < *a.request)) return {b.request, a.agenda};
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
      same->tally.add(party.tally);
    }
  }
  a.last_arrival = std::max(a.last_arrival, b.last_arrival);
  a.team_imbalance += b.team_imbalance;
  a.unfinished += b.unfinished;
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
  if (ballot.request) return encode(ballot.agenda, true, *ballot.request);
  std::string bytes =
      encode(ballot.agenda, false, ballot.last_arrival, ballot.released, ballot.spreads,
             ballot.team_imbalance, ballot.unfinished, ballot.parties.size());
  for (const auto& [stance, meeting, site, ranks, tally] : ballot.parties) {
    bytes += encode(stance, meeting.owner, meeting.kind, meeting.arguments, meeting.description,
                    meeting.advice, meeting.needs_everyone, meeting.members, site, ranks.words);
    bytes += tally.encoded();
  }
  return bytes;
}

Ballot decode_ballot(std::string_view bytes) {
  WireReader reader(bytes);
  Ballot ballot{.agenda = reader.next<std::uint64_t>()};
  if (reader.next<bool>()) return {reader.next<Request>(), ballot.agenda};
  reader.read(ballot.last_arrival, ballot.released, ballot.spreads, ballot.team_imbalance,
              ballot.unfinished);
  for (auto count = reader.next<std::size_t>(); count > 0; --count) {
    auto& [stance, meeting, site, ranks, tally] = ballot.parties.emplace_back();
    reader.read(stance, meeting.owner, meeting.kind, meeting.arguments, meeting.description,
                meeting.advice, meeting.needs_everyone, meeting.members, site, ranks.words);
    tally.read_from(reader);
  }
  return ballot;
}

Verdict decide(const Ballot& ballot, bool inside_join) {
  Verdict verdict;
  RankSet everyone;
  bool has_exited = false;
  for (const Party& party : ballot.parties) {
    everyone.insert(party.ranks);
    has_exited |= party.stance == Stance::kExited;
    if (party.stance == Stance::kJoined) verdict.joined.insert(party.ranks);
    if (party.stance == Stance::kActive) verdict.active.insert(party.ranks);
  }
  const std::vector<Verdict::Ready> meetings = meetings_of(ballot);
  for (Verdict::Ready each : meetings) {
    std::vector<int> absent = each.meeting.members.empty() ? everyone.list() : each.meeting.members;
    std::erase_if(absent, [&](int rank) { return each.attendance.active.contains(rank); });
    if (!std::ranges::all_of(absent, [&](int rank) { return verdict.joined.contains(rank); }))
      continue;
    if (each.meeting.needs_everyone && !absent.empty()) {
      verdict.error = absl::StrCat("a rank that has joined cannot take part in this call:",
                                   describe(ballot.parties), "\nMake it outside the Join.");
    }
    each.attendance.is_tally_complete = absent.empty() && ballot.released.empty();
    verdict.ready.push_back(std::move(each));
  }
  if (verdict.ready.empty() && (!meetings.empty() || (has_exited && !verdict.joined.empty()))) {
    verdict.error = explain_standstill(ballot, meetings, has_exited, inside_join);
  }
  return verdict;
}

}  // namespace lockstep::internal
