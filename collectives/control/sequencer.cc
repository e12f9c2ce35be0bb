#include "lockstep/collectives/control/sequencer.h"

#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "lockstep/collectives/control/uncaught.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

std::string describe(CallSite site) {
  return site.file() == nullptr ? "" : absl::StrCat(site.file(), ":", site.line());
}

std::string merge_encoded(std::string_view a, std::string_view b) {
  return encode_ballot(merge(decode_ballot(a), decode_ballot(b)));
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

void Sequencer::request(Request request, absl::FunctionRef<void()> launch) {
  request.backwards = backwards_;
  std::string description = participants_.at(request.model)->describe(request);
  while (true) {
    const Request winner = vote({.request = request}, description).request.value_or(request);
    if (request.is_served_by(winner)) break;
    serve(winner);
  }
  monitor_.note(std::move(description));
  run_agreed(launch);
}

void Sequencer::meet(const Meeting& meeting, CallSite site,
                     absl::FunctionRef<void(const RankSet&)> body) {
  catch_up();
  Arrival arrival;
  const Verdict verdict = wait_at({.meeting = meeting, .site = describe(site)}, arrival);
  hold(meeting, [&] { body(verdict.active); });
}

void Sequencer::meet_to_create(const std::string& description, CallSite site,
                               absl::FunctionRef<void()> body) {
  meet({.arguments = description, .description = description, .needs_everyone = true}, site,
       [&](const RankSet& /*active*/) { body(); });
}

void Sequencer::catch_up() {
  if (std::exchange(catching_up_, true)) return;
  const absl::Cleanup done = [this] { catching_up_ = false; };
  for (const auto& [id, participant] : snapshot(participants_)) participant->catch_up();
}

void Sequencer::count_backward(std::int64_t task) {
  if (std::exchange(last_backward_task_, task) != task) ++backwards_;
}

JoinOutcome Sequencer::finish_join(CallSite site) {
  catch_up();
  const auto joined_in = static_cast<std::uint64_t>(channel_.folds());
  const Party party{.stance = Stance::kJoined,
                    .meeting = {.description = "Join::finish()"},
                    .site = describe(site)};
  while (true) {
    Arrival arrival{joined_in, channel_.rank()};
    const Verdict verdict = wait_at(party, arrival);
    if (verdict.meeting) {
      const Meeting& meeting = *verdict.meeting;
      hold(meeting,
           [&] { find(meeting.host, meeting.description)->attend(meeting, verdict.active); });
      continue;
    }
    const JoinOutcome outcome{static_cast<int>(arrival.rank), arrival.round == joined_in};
    join_.reset();
    hold(party.meeting, [&] {
      for (const auto& [id, participant] : snapshot(participants_)) {
        participant->end_join(outcome.last_joiner);
      }
    });
    return outcome;
  }
}

void Sequencer::exit() {
  Arrival arrival;
  wait_at({.stance = Stance::kExited, .meeting = {.description = "the end of the program"}},
          arrival);
}

Ballot Sequencer::vote(const Ballot& ballot, std::string_view purpose) {
  return decode_ballot(channel_.fold(encode_ballot(ballot), merge_encoded, purpose));
}

Verdict Sequencer::wait_at(Party party, Arrival& arrival) {
  party.ranks = RankSet::of(channel_.rank());
  const std::string purpose =
      absl::StrCat(party.meeting.description, party.site.empty() ? "" : " at ", party.site);
  const Ballot mine{.parties = {std::move(party)},
                    .last_arrival = arrival,
                    .released = {released_.begin(), released_.end()},
                    .spreads = comparisons_.own()};
  Ballot all = vote(mine, purpose);
  for (; all.request; all = vote(mine, purpose)) serve(*all.request);

  arrival = all.last_arrival;
  comparisons_.learn(all.spreads);
  for (const ParticipantId id : all.released) {
    participants_.erase(id);
    released_.erase(id);
  }
  Verdict verdict = decide(all, join_.has_value());
  if (!verdict.error.empty()) monitor_.raise(verdict.error);
  if (verdict.meeting && !verdict.joined.empty() && join_ && join_->throw_on_early_termination) {
    join_.reset();
    throw EarlyTermination(absl::StrCat(verdict.joined.describe(), " ran out of work before ",
                                        verdict.active.describe(),
                                        ", and the Join has throw_on_early_termination set"));
  }
  return verdict;
}

void Sequencer::serve(const Request& request) {
  run_agreed([&] {
    const std::shared_ptr<Participant> model = find(request.model, "a sharded model");
    monitor_.note(model->describe(request) + ", for another rank");
    model->serve(request);
  });
}

void Sequencer::hold(const Meeting& meeting, absl::FunctionRef<void()> body) {
  backwards_ = 0;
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
