// The sequencer lets ranks do different work. Collectives carry no names, so before each one the
// ranks agree on which it is, in a *round*: every rank posts what it wants next, and the least
// request runs everywhere. Ranks that wanted something else serve it and post again. When no rank
// has a request, they are all at a *meeting* or have joined.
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

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/control/ballot.h"
#include "lockstep/collectives/control/channel.h"
#include "lockstep/collectives/control/comparisons.h"
#include "lockstep/collectives/control/monitor.h"

namespace lockstep::internal {

// For calls that Lockstep makes on the user's behalf.
inline constexpr CallSite kUnknownSite = CallSite::current(nullptr, 0);

class Participant {
 public:
  virtual ~Participant() = default;

  // Does a joined rank's part in a meeting of the `active` ranks.
  virtual void attend(const Meeting& meeting, const RankSet& active) = 0;

  // Launches a collective that only other ranks asked for.
  virtual void serve(const Request& /*request*/) {}
  virtual std::string describe(const Request& /*request*/) const { return {}; }

  // A chance to hold a meeting for something that the user did without telling Lockstep.
  virtual void catch_up() {}
  // Runs on all ranks together once all have joined.
  virtual void end_join(int /*last_joiner*/) {}
};

struct JoinRules {
  ParticipantId host = 0;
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
  Sequencer(Channel& channel, Monitor& monitor) : channel_(channel), monitor_(monitor) {}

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
  // Serves others until all active ranks are at `meeting`, and then calls `body` with their set.
  void meet(const Meeting& meeting, CallSite site, absl::FunctionRef<void(const RankSet&)> body);
  // A meeting for creating something on every rank.
  void meet_to_create(const std::string& description, CallSite site,
                      absl::FunctionRef<void()> body);
  // Lets every participant catch up. Meetings do this by themselves.
  void catch_up();
  // Notes that an autograd graph task has ended. Several models may report the same one.
  void count_backward(std::int64_t task);

  Comparisons& comparisons() { return comparisons_; }

  void begin_join(JoinRules rules) { join_ = rules; }
  const std::optional<JoinRules>& join() const { return join_; }
  // Serves requests and attends meetings until all ranks have joined.
  JoinOutcome finish_join(CallSite site);
  // Serves requests until all ranks are here.
  void exit();

 private:
  Ballot vote(const Ballot& ballot, std::string_view purpose);
  // Returns once no rank has a request.
  Verdict wait_at(Party party, Arrival& arrival);
  void serve(const Request& request);
  void hold(const Meeting& meeting, absl::FunctionRef<void()> body);
  void run_agreed(absl::FunctionRef<void()> work);

  Channel& channel_;
  Monitor& monitor_;
  std::map<ParticipantId, std::shared_ptr<Participant>> participants_;
  std::set<ParticipantId> released_;
  Comparisons comparisons_;
  ParticipantId next_id_ = 1;
  std::optional<JoinRules> join_;
  std::uint32_t backwards_ = 0;
  std::int64_t last_backward_task_ = -1;
  bool catching_up_ = false;
};

}  // namespace lockstep::internal
