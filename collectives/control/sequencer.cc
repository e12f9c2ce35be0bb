#include "lockstep/collectives/control/sequencer.h"

#include <utility>
#include <vector>

#include <c10/util/hash.h>
#include <algorithm>
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

constexpr int kMostServedAhead = 4;

std::string describe(CallSite site) {
  return site.file() == nullptr ? "" : absl::StrCat(site.file(), ":", site.line());
}

std::string describe(const Party& party) {
  return absl::StrCat(party.meeting.description, party.site.empty() ? "" : " at ", party.site);
}

Ballot vote(Channel& channel, const Ballot& ballot, std::string_view purpose) {
  const auto merge_encoded = [](std::string_view a, std::string_view b) {
    return encode_ballot(merge(decode_ballot(a), decode_ballot(b)));
  };
  return decode_ballot(channel.fold(encode_ballot(ballot), merge_encoded, purpose));
}

// Not the arguments, which change from step to step as a learning rate does.
std::uint64_t occasion_of(const Ballot& ballot) {
  std::uint64_t occasion = 0;
  for (const Party& party : ballot.parties) {
    occasion += c10::get_hash(party.meeting.owner, party.meeting.kind, party.site);
  }
  return occasion;
}

// A copy, since what a participant does may add or remove others.
auto snapshot(const std::map<ParticipantId, std::shared_ptr<Participant>>& participants) {
  return std::vector(participants.begin(), participants.end());
}

}  // namespace

ParticipantId Sequencer::add(std::shared_ptr<Participant> participant) {
  participants_.emplace(next_id_, std::move(participant));
  return next_id_++;
}

void Sequencer::note_for_team(std::string_view identity, const std::string& description) {
  std::erase_if(watches_, [](const auto& watch) { return watch.expired(); });
  for (const auto& watch : watches_) watch.lock()->note(identity, description);
}

void Sequencer::request(Request request, absl::FunctionRef<void()> launch) {
  monitor_.check();
  request.pass = passes_;
  std::string description = participants_.at(request.owner)->describe(request);
  note_for_team(description, description);
  agenda_.note(*serve_until_turn(request, {}, description).request, request);
  ++time_;
  monitor_.note(std::move(description));
  run_agreed(launch);
}

void Sequencer::request_among(Channel& voters, const Request& request,
                              absl::FunctionRef<void()> launch) {
  std::string description = participants_.at(request.owner)->describe(request);
  note_for_team(description, description);
  while (true) {
    const Request least = *vote(voters, {request}, description).request;
    if (request.is_served_by(least)) break;
    launch_for_others(least);
  }
  monitor_.note(std::move(description));
  run_agreed(launch);
}

bool Sequencer::serve_among(Channel& voters, bool finished) {
  while (true) {
    const Ballot all =
        vote(voters, {.unfinished = finished ? 0U : 1U}, "the end of a pipeline's task");
    if (!all.request) return all.unfinished == 0;
    launch_for_others(*all.request);
  }
}

void Sequencer::meet(const Meeting& meeting, CallSite site, Body body, MakeTally make_tally) {
  catch_up();
  Party party{.meeting = meeting, .site = describe(site)};
  arrive(party);
  while (true) {
    party.tally = make_tally();
    Arrival arrival;
    const Verdict verdict = wait_at(party, arrival);
    for (const Verdict::Ready& ready : verdict.ready) {
      if (!ready.attendance.active.contains(channel_.rank())) continue;
      conduct(meeting, [&] { body(ready.attendance); });
      return;
    }
  }
}

void Sequencer::meet_to_create(const std::string& description, CallSite site,
                               absl::FunctionRef<void()> body) {
  meet({.arguments = description, .description = description, .needs_everyone = true}, site,
       [&](const Attendance& /*attendance*/) { body(); });
}

void Sequencer::catch_up() {
  if (std::exchange(catching_up_, true)) return;
  const absl::Cleanup done = [this] { catching_up_ = false; };
  for (const auto& [id, participant] : snapshot(participants_)) participant->catch_up();
}

void Sequencer::end_pass(std::int64_t pass) {
  if (std::exchange(last_pass_, pass) != pass) ++passes_;
}

JoinOutcome Sequencer::finish_join(CallSite site) {
  catch_up();
  const std::uint64_t joined_at = time_;
  const Party party{.stance = Stance::kJoined,
                    .meeting = {.description = "Join::finish()"},
                    .site = describe(site)};
  arrive(party);
  while (true) {
    Arrival arrival{joined_at, channel_.rank()};
    const Verdict verdict = wait_at(party, arrival);
    for (const Verdict::Ready& ready : verdict.ready) {
      const Meeting& meeting = ready.meeting;
      if (!meeting.concerns(channel_.rank())) continue;
      conduct(meeting,
              [&] { find(meeting.owner, meeting.description)->attend(meeting, ready.attendance); });
    }
    if (!verdict.ready.empty()) continue;
    const JoinOutcome outcome{static_cast<int>(arrival.rank), arrival.time == joined_at};
    join_.reset();
    conduct(party.meeting, [&] {
      for (const auto& [id, participant] : snapshot(participants_)) {
        participant->end_join(outcome.last_joiner);
      }
    });
    return outcome;
  }
}

void Sequencer::exit() {
  const Party party{.stance = Stance::kExited,
                    .meeting = {.description = "the end of the program"}};
  arrive(party);
  for (Arrival arrival; !wait_at(party, arrival).ready.empty();) {
  }
}

Ballot Sequencer::serve_until_turn(const std::optional<Request>& wanted, Ballot ballot,
                                   std::string_view purpose) {
  if (!forbidden_.empty()) throw Error(absl::StrCat(purpose, " is not possible ", forbidden_));

  ballot.request = wanted;
  while (!follow_agenda(wanted)) {
    // A rank that votes alone waits for nobody, and has nothing to gain.
    ballot.agenda = channel_.size() > 1 ? agenda_.expectation(wanted) : 0;
    Ballot all = vote(channel_, ballot, purpose);
    if (all.request && all.agenda != 0) {
      agenda_.bind();
    } else if (!all.request || (wanted && wanted->is_served_by(*all.request))) {
      return all;
    } else {
      serve(*all.request);
    }
  }
  return {agenda_.next()};
}

bool Sequencer::follow_agenda(const std::optional<Request>& wanted) {
  for (int served = 1; const std::optional<Request> next = agenda_.next(); ++served) {
    const Agenda::Role role = agenda_.role(wanted);
    if (role == Agenda::Role::kLaunches) return true;
    serve(*next);
    // If this rank ran far ahead of the others, one of its waits would have to outlast all that
    // they do in between, and time out.
    if (role == Agenda::Role::kServesTheRest || served % kMostServedAhead == 0) await_data_();
  }
  return false;
}

// Which meeting it is, the ballot compares.
void Sequencer::arrive(const Party& party) { note_for_team(encode(party.stance), describe(party)); }

Verdict Sequencer::wait_at(const Party& party, Arrival& arrival) {
  Ballot mine{.parties = {party},
              .last_arrival = arrival,
              .released = {released_.begin(), released_.end()},
              .spreads = comparisons_.own()};
  mine.parties.front().ranks = RankSet::of(channel_.rank());
  for (const auto& weak : watches_) {
    if (const std::shared_ptr<TeamWatch> watch = weak.lock())
      mine.team_imbalance += watch->imbalance();
  }
  const std::string purpose = describe(party);
  const Ballot all = serve_until_turn(std::nullopt, mine, purpose);

  if (all.team_imbalance != 0) {
    monitor_.fail_with_symptom("the ranks of a team took different paths before " + purpose);
    monitor_.check();
  }
  passes_ = 0;
  time_ = ((time_ >> 32U) + 1) << 32U;
  agenda_.end_stretch(occasion_of(all));
  arrival = all.last_arrival;
  comparisons_.learn(all.spreads);
  for (const ParticipantId id : all.released) {
    participants_.erase(id);
    released_.erase(id);
    agenda_.forget();
  }

  Verdict verdict = decide(all, join_.has_value());
  if (!verdict.error.empty()) monitor_.raise(verdict.error);
  if (!verdict.ready.empty() && !verdict.joined.empty() && join_ &&
      join_->throw_on_early_termination) {
    join_.reset();
    throw EarlyTermination(absl::StrCat(verdict.joined.describe(), " ran out of work before ",
                                        verdict.active.describe(),
                                        ", and the Join has throw_on_early_termination set"));
  }
  return verdict;
}

void Sequencer::serve(const Request& request) {
  agenda_.note(request, std::nullopt);
  ++time_;
  launch_for_others(request);
}

void Sequencer::launch_for_others(const Request& request) {
  run_agreed([&] {
    const std::shared_ptr<Participant> owner = find(request.owner, "a collective");
    monitor_.note(owner->describe(request) + ", for another rank");
    owner->serve(request);
  });
}

void Sequencer::conduct(const Meeting& meeting, absl::FunctionRef<void()> body) {
  monitor_.note(meeting.description);
  run_agreed(body);
}

void Sequencer::run_agreed(absl::FunctionRef<void()> work) {
  try {
    work();
  } catch (...) {
    monitor_.raise(describe_current_exception(channel_.rank()));
  }
}

std::shared_ptr<Participant> Sequencer::find(ParticipantId id, const std::string& needed_for) {
  const auto found = participants_.find(id);
  if (found == participants_.end()) {
    throw Error(absl::StrCat("it has destroyed the object that other ranks need for ", needed_for,
                             "; keep it until Join::finish() has returned"));
  }
  return found->second;
}

}  // namespace lockstep::internal
