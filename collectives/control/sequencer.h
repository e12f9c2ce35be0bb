// The sequencer lets ranks do different work. Collectives carry no names, so before each one the
// ranks agree on which it is, in a *round*: every rank posts what it wants next, and the least
// request runs everywhere. Ranks that wanted something else serve it and post again. When no rank
// has a request, they are all at a *meeting* or have joined.
//
// Ranks that repeat themselves agree on all of it in one round: see agenda.h.
//
// There is no serving thread: a rank serves while it waits for its own turn. So nothing depends on
// timing, and a rerun repeats the same collectives in the same order.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include <functional>
#include <string_view>
#include <utility>
#include <vector>
#include "absl/functional/function_ref.h"
#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/control/agenda.h"
#include "lockstep/collectives/control/ballot.h"
#include "lockstep/collectives/control/channel.h"
#include "lockstep/collectives/control/comparisons.h"
#include "lockstep/collectives/control/monitor.h"
#include "lockstep/collectives/control/team_watch.h"

namespace lockstep::internal {

// For calls that Lockstep makes on the user's behalf.
inline constexpr CallSite kUnknownSite = CallSite::current(nullptr, 0);

class Participant {
 public:
  virtual ~Participant() = default;

  // Does a joined rank's part in a meeting.
  virtual void attend(const Meeting& meeting, const Attendance& attendance) = 0;

  // Launches a collective that only other ranks asked for.
  virtual void serve(const Request& /*request*/) {}
  virtual std::string describe(const Request& /*request*/) const { return {}; }

  // A chance to hold a meeting for something that the user did without telling Lockstep.
  virtual void catch_up() {}
  // Runs on all ranks together once all have joined.
  virtual void end_join(int /*last_joiner*/) {}
};

struct JoinRules {
  ParticipantId owner = 0;
  bool throw_on_early_termination = false;
  bool divide_by_initial_world_size = false;
};

struct JoinOutcome {
  int last_joiner;
  bool is_last_joiner;
};

// One thread at a time. Callbacks run on the caller's thread, and if one throws, the world fails:
// the other ranks are by then committed to the same collective.
class Sequencer {
 public:
  // `await_data` blocks until all that this rank has launched has ended.
  Sequencer(Channel& channel, Monitor& monitor, std::function<void()> await_data)
      : channel_(channel), monitor_(monitor), await_data_(std::move(await_data)) {}

  // For as long as it lives, `watch` is told of every request and meeting of this rank's own.
  void add_watch(std::weak_ptr<TeamWatch> watch) { watches_.push_back(std::move(watch)); }
  // Tells the watches of a step that teammates must take alike.
  void note_for_team(std::string_view identity, const std::string& description);

  // All ranks must add participants in the same order: inside a meeting that needs everyone.
  ParticipantId add(std::shared_ptr<Participant> participant);
  // For one that keeps the world alive, and so cannot be owned by it. It must remove() itself.
  ParticipantId add_borrowed(Participant& participant) {
    return add(std::shared_ptr<Participant>(std::shared_ptr<void>(), &participant));
  }
  // Throws if this rank has dropped it.
  std::shared_ptr<Participant> find(ParticipantId id, const std::string& needed_for);
  const std::map<ParticipantId, std::shared_ptr<Participant>>& participants() const {
    return participants_;
  }
  // This rank is done with the participant. It goes on serving until all ranks have said so.
  void release(ParticipantId id) { released_.insert(id); }
  // Drops the participant at once. A meeting that it would have to attend fails the world.
  void remove(ParticipantId id) { participants_.erase(id); }
  void remove_all() { participants_.clear(); }

  // Serves others until the ranks agree on `request`, and then calls `launch`.
  void request(Request request, absl::FunctionRef<void()> launch);
  // Serves others until all of its members are at `meeting` or have joined, and then calls `body`.
  // `make_tally` gives what this rank brings, and may be called more than once.
  using Body = absl::FunctionRef<void(const Attendance&)>;
  using MakeTally = absl::FunctionRef<Tally()>;
  void meet(const Meeting& meeting, CallSite site, Body body, MakeTally make_tally);
  void meet(const Meeting& meeting, CallSite site, Body body) {
    meet(meeting, site, body, [] { return Tally(); });
  }

  // A meeting for creating something on every rank.
  void meet_to_create(const std::string& description, CallSite site,
                      absl::FunctionRef<void()> body);
  // Lets every participant catch up. Meetings do this by themselves.
  void catch_up();
  // Ends a pass over the models, such as a micro-batch. Requests of earlier passes come first.
  // Several participants may report the same one.
  void end_pass(std::int64_t pass);

  // While there is a `reason`, other ranks may be waiting for this one's data and will not vote. So
  // a request or a meeting throws.
  void forbid_rounds(std::string reason) { forbidden_ = std::move(reason); }
  bool allows_rounds() const { return forbidden_.empty(); }

  // For requests that concern some ranks alone, in a part of the program that those go through
  // together. This works while rounds are forbidden, and is never agreed ahead.
  void request_among(Channel& voters, const Request& request, absl::FunctionRef<void()> launch);
  // Serves until none of them has a request. Returns whether all have then `finished` that part.
  bool serve_among(Channel& voters, bool finished);

  Comparisons& comparisons() { return comparisons_; }

  void begin_join(JoinRules rules) { join_ = rules; }
  const std::optional<JoinRules>& join() const { return join_; }
  // Serves requests and attends meetings until all ranks have joined.
  JoinOutcome finish_join(CallSite site);
  // Serves requests until all ranks are here.
  void exit();

 private:
  // Serves until it is the turn of `wanted`, or without one, until no rank has a request. Returns
  // the last round's ballot. `ballot` is this rank's, if it wants nothing.
  Ballot serve_until_turn(const std::optional<Request>& wanted, Ballot ballot,
                          std::string_view purpose);
  // Returns whether the turn of `wanted` has come.
  bool follow_agenda(const std::optional<Request>& wanted);
  void arrive(const Party& party);
  // One world-wide round in which no rank has a request.
  Verdict wait_at(const Party& party, Arrival& arrival);
  void serve(const Request& request);
  void launch_for_others(const Request& request);
  void conduct(const Meeting& meeting, absl::FunctionRef<void()> body);
  void run_agreed(absl::FunctionRef<void()> work);

  Channel& channel_;
  Monitor& monitor_;
  std::function<void()> await_data_;

  Agenda agenda_;
  std::vector<std::weak_ptr<TeamWatch>> watches_;
  std::map<ParticipantId, std::shared_ptr<Participant>> participants_;
  std::set<ParticipantId> released_;
  Comparisons comparisons_;
  ParticipantId next_id_ = 1;
  std::optional<JoinRules> join_;
  std::uint32_t passes_ = 0;  // In this stretch.
  std::int64_t last_pass_ = -1;
  std::uint64_t time_ = 0;  // For an Arrival: stretches in the high half, and requests in the low.
  bool catching_up_ = false;
  std::string forbidden_;
};

}  // namespace lockstep::internal
