#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/optim/schedule.h"
#include "lockstep/fsdp/optim/update_rule.h"

namespace lockstep::internal {

// What is behind a lockstep::Optimizer. A step is a meeting that carries every group's options, so
// a joined rank updates its shards exactly as the active ones do.
class ShardedOptimizer final : public Participant {
 public:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;
  using RuleBuilder = std::function<std::unique_ptr<UpdateRule>(const Groups&, Offloader&)>;

  // Collective. `groups` are the user's, whose options may change between steps.
  ShardedOptimizer(std::shared_ptr<Engine> engine, Groups& groups, const RuleBuilder& build,
                   CallSite site);
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;
  ~ShardedOptimizer() override;

  // The groups have moved.
  void rebind(Groups& groups) { groups_ = &groups; }

  void step(CallSite site);
  void zero_grad(CallSite site);
  void set_schedule(Schedule schedule) { schedule_ = std::move(schedule); }
  double schedule_factor() const;
  std::int64_t step_count() const { return step_count_; }
  ParticipantId id() const { return id_; }
  ModelContext& context() const { return engine_->state().context; }

  // For a GradScaler's meeting.
  Tally tally() const { return engine_->tally(); }
  at::Tensor unscale(const Attendance& attendance, const at::Tensor& loss_scale) {
    return engine_->unscale(attendance, parameters_, loss_scale);
  }
  const std::vector<int>& parameters() const { return parameters_; }

  // For checkpoints.
  Groups& groups() const { return *groups_; }
  void set_step_count(std::int64_t count) { step_count_ = count; }
  UpdateRule::State state(int parameter) const {
    return rule_->state(memberships_[parameter].group, memberships_[parameter].index);
  }
  void set_state(int parameter, UpdateRule::State state) {
    rule_->set_state(memberships_[parameter].group, memberships_[parameter].index,
                     std::move(state));
  }

  void attend(const Meeting& meeting, const Attendance& attendance) override;

 private:
  struct Membership {
    std::size_t group = 0;
    std::size_t index = 0;
  };

  // Records the groups' parameters, and returns the groups with this rank's shards in their place.
  Groups claim_parameters();
  void reserve_state();
  void check_groups_unchanged() const;
  void update(const Attendance& attendance, double schedule_factor);

  std::shared_ptr<Engine> engine_;
  Groups* groups_;
  std::vector<std::size_t> group_sizes_;
  std::vector<int> parameters_;          // Ascending.
  std::vector<Membership> memberships_;  // By parameter.
  std::unique_ptr<UpdateRule> rule_;
  ParticipantId id_ = 0;
  Schedule schedule_;
  std::int64_t step_count_ = 0;
};

}  // namespace lockstep::internal
