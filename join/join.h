#pragma once

#include <torch/arg.h>

#include <memory>
#include <vector>

#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/world.h"

namespace lockstep {

class Join;

/// What a rank that has joined does in place of a Joinable's own work.
class JoinHook {
 public:
  virtual ~JoinHook() = default;

  /// Runs on each joined rank whenever the active ranks call Join::notify_join_context for this
  /// hook's Joinable. Collectives called here match those that the active ranks make next, and this
  /// rank counts as active in them. Those that follow the hook's last are served as usual. If it
  /// throws, the world fails.
  virtual void main_hook() {}

  /// Runs once on every rank, after all have joined. It may call collectives. `is_last_joiner` is
  /// true on all ranks that were last, so with equal work on every rank. If it throws, so does this
  /// rank's finish(), without running the later hooks.
  virtual void post_hook(bool /*is_last_joiner*/) {}
};

/// An object that has work to do on a joined rank. Sharded models, their optimizers and World's
/// collectives need none of this: they take part in any Join by themselves.
class Joinable {
 public:
  Joinable() = default;
  /// A copy is in no Join.
  Joinable(const Joinable& /*other*/) noexcept {}
  // NOLINTNEXTLINE(bugprone-unhandled-self-assignment)
  Joinable& operator=(const Joinable& /*other*/) noexcept { return *this; }
  virtual ~Joinable() = default;

  /// Called once by each enabled Join that lists this object.
  virtual std::unique_ptr<JoinHook> join_hook() = 0;

 private:
  friend class Join;
  Join* join_ = nullptr;
};

struct JoinOptions {
  /// With false, the Join communicates nothing and runs no hook, and ranks must do equal work.
  TORCH_ARG(bool, enable) = true;
  /// With true, all ranks throw EarlyTermination as soon as one has joined while another has more
  /// to do: the former from finish(), the latter from their next collective call.
  TORCH_ARG(bool, throw_on_early_termination) = false;
  /// Gradients of a plain backward() are averaged over the ranks that contributed, or with true,
  /// over all ranks, as in PyTorch's DDP. ShardedModel::backward's weights are not affected.
  TORCH_ARG(bool, divide_by_initial_world_size) = false;
};

/// Lets ranks run out of work at different times. A rank that has called finish() has *joined*: it
/// goes on sending its shards, receiving gradients and stepping its optimizers for the ranks that
/// are still *active*. A world has one Join at a time; make a new one for each epoch.
class Join {
 public:
  /// Collective. Models and optimizers must exist before a rank joins.
  explicit Join(const World& world, const JoinOptions& options = {},
                CallSite site = CallSite::current());
  /// Collective. All ranks list their `joinables` in the same order; they must outlive the Join.
  Join(const World& world, const std::vector<Joinable*>& joinables, const JoinOptions& options = {},
       CallSite site = CallSite::current());
  Join(const Join&) = delete;
  Join& operator=(const Join&) = delete;
  /// Communicates nothing. If finish() was not called it fails the world, so that peers throw.
  ~Join();

  /// Collective. Serves the active ranks until all have joined, gives all ranks the buffers of the
  /// one that trained last, and runs the post hooks in list order. Returns the last rank to join;
  /// if several were last, the highest. A disabled Join returns size() - 1 at once. A second call
  /// throws.
  int finish(CallSite site = CallSite::current());

  /// Collective. Makes the joined ranks run the main hook of `joinable`, which calls this before
  /// its own work. Does nothing if `joinable` is in no enabled Join.
  static void notify_join_context(Joinable& joinable, CallSite site = CallSite::current());

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
