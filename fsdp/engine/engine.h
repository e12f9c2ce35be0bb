#pragma once

#include <ATen/core/Tensor.h>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <optional>
#include "absl/functional/function_ref.h"
#include "lockstep/collectives/neighbours.h"
#include "lockstep/collectives/world.h"
#include "lockstep/fsdp/engine/model_state.h"
#include "lockstep/fsdp/engine/paged_model.h"
#include "lockstep/fsdp/gradients/gradients.h"
#include "lockstep/fsdp/libtorch/backward_listener.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// One sharded model on one rank: it owns the parts, and conducts the meetings about gradients. Each
// meeting's work is a function that active and joined ranks both run.
//
// The sequencer owns the engine, since its shards must be served for as long as any rank uses the
// model. What create() returns is this rank's *handle*: it keeps the world alive, and parameters
// and autograd refer to it weakly.
class Engine final : public Participant {
 public:
  // Collective.
  static std::shared_ptr<Engine> create(const World& world, const UnitPlan& plan,
                                        const Settings& settings, CallSite site);

  Engine(Runtime& runtime, const UnitPlan& plan, const Settings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;

  Runtime& runtime() const { return context_.runtime; }
  const Layout& layout() const { return context_.layout; }
  const PagedModel& paged() const { return paged_; }
  ModelState& state() { return state_; }
  std::string summary() const;
  ShardStats stats() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);

  // Not collective. This rank's buffers and ignored parameters, or with several stages, the
  // versions that a save would choose.
  std::vector<NamedTensor> trained_local_tensors() ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);

  // Of a model with several stages.
  Neighbours& neighbours() ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock) { return *neighbours_; }
  // A meeting of the team, which must all have come to this `call`.
  void meet_team(const std::string& call, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);

  // These bracket ShardedModel::backward.
  void begin_weighted_backward(double weight) ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void end_weighted_backward(double weight, bool has_completed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock) {
    ledger_.end_weighted_backward(weight, has_completed);
  }

  // Meetings.
  void zero_grad(const std::vector<int>& parameters, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void sync_gradients(CallSite site) ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  at::Tensor clip_grad_norm(const std::vector<int>& parameters, double max_norm, double norm_type,
                            CallSite site) ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void clip_grad_value(const std::vector<int>& parameters, double limit, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void replace_gradient(int parameter, const at::Tensor& values, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void lerp(Engine& end, double weight, CallSite site) ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  at::Tensor full_gradient(int parameter, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);
  void set_divide_factor(std::optional<double> factor, CallSite site)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(runtime_lock);

  // For others' meetings: what an active rank brings, and then two things that the body can do.
  Tally tally() const { return gradients_.tally(); }

  // Lets `update` change the shards of those `parameters` that have a gradient, and clears their
  // gradients. Returns false if the step was skipped for want of weight.
  struct UpdateTraits {
    bool rounds;       // It keeps the rounded shards in step.
    bool changes_all;  // Those without a gradient too.
  };
  using Update = absl::FunctionRef<void(std::span<const Gradient>)>;
  bool step(const Attendance& attendance, const std::vector<int>& parameters, UpdateTraits traits,
            Update update);

  // See Gradients::unscale.
  at::Tensor unscale(const Attendance& attendance, const std::vector<int>& parameters,
                     const at::Tensor& loss_scale) {
    return gradients_.unscale(attendance, parameters, loss_scale);
  }

  void attend(const Meeting& meeting, const Attendance& attendance) override;
  void serve(const Request& request) override;
  std::string describe(const Request& request) const override;
  void catch_up() override;
  void end_join(int last_joiner) override;

 private:
  Ledger::All all_ledgers() const;
  void take_over(const std::shared_ptr<Engine>& handle);
  void hear_backward();

  // No list stands for all parameters, which keeps the usual meeting small.
  std::vector<int> abbreviate(const std::vector<int>& parameters) const;
  std::vector<int> expand(std::vector<int> parameters) const;
  std::string describe(const std::vector<int>& parameters) const;

  Meeting zero_grad_of(const std::vector<int>& parameters) const;

  // Meets, and returns the result of the meeting's work.
  at::Tensor meet(const Meeting& meeting, CallSite site);
  at::Tensor perform(const Meeting& meeting, const Attendance& attendance);

  ModelContext context_;
  std::optional<Neighbours> neighbours_;
  LocalTensors local_tensors_;
  Pager pager_{context_};
  Shards shards_{context_, pager_, [this] {
                   if (experts_) experts_->drop_weights();
                 }};
  Staging staging_{context_};
  Sums sums_{context_};
  Reducer reducer_{context_, staging_, sums_};
  Ledger ledger_{context_.layout.parameter_count(), [this] { return all_ledgers(); }};
  Gradients gradients_{context_, staging_, sums_, reducer_, ledger_};
  BackwardTracker tracker_{context_, pager_,  staging_,
                           reducer_, ledger_, [this] { local_tensors_.note_backward(); }};
  std::unique_ptr<ExpertServer> experts_;  // Null unless they are spread.
  std::unique_ptr<Placeholders> placeholders_;
  std::shared_ptr<BackwardListener> listener_;
  bool has_backward_after_clearing_ = false;  // It counts once the clearing has taken effect.
  PagedModel paged_{context_.runtime,      context_.layout, context_.settings, context_.tensor_axis,
                    context_.context_axis, &pager_,         &tracker_,         &shards_};
  ModelState state_;
};

}  // namespace lockstep::internal
