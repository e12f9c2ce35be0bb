#pragma once

#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <span>
#include "lockstep/fsdp/engine/engine.h"
#include "lockstep/fsdp/optim/schedule.h"
#include "lockstep/fsdp/optim/update_rule.h"
#include "lockstep/fsdp/optim/wrapped_type.h"

namespace lockstep::internal {

// What is behind a lockstep::Optimizer. A step is a meeting that carries every group's options, so
// a joined rank updates its shards exactly as the active ones do.
class ShardedOptimizer final : public Participant {
 public:
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;

  // `groups` are those that the user sees, whose options may change between steps. It is empty.
  ShardedOptimizer(std::shared_ptr<Engine> engine, std::unique_ptr<UpdateRule> rule,
                   const torch::optim::OptimizerOptions& defaults, const OptionsType& options_type,
                   Groups& groups);
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;
  ~ShardedOptimizer() override;

  // The groups have moved.
  void rebind(Groups& groups) { groups_ = &groups; }

  // Meetings. The first comes once, before all else.
  void start(const Groups& groups, CallSite site);
  void add_group(const torch::optim::OptimizerParamGroup& group, CallSite site);
  void step(bool had_closure, CallSite site);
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
  UpdateRule& rule() const { return *rule_; }
  // All ranks call it together, once the count or the options have changed.
  void choose_how_replicas_sum() const;
  // See read_own_options. Throws if they have changed and cannot be read.
  std::string own_options(std::size_t group) const;

  void attend(const Meeting& meeting, const Attendance& attendance) override;

 private:
  enum Kind : std::uint8_t { kStep, kAddGroup };

  // What this remembers of a group, to notice the user's changes.
  struct Known {
    std::vector<int> parameters;
    // See opaque_memory_of.
    std::string first_options;
    std::string stepped_options;
  };

  // Throws unless they can be added.
  std::vector<UpdateRule::NewGroup> check_new(
      std::span<const torch::optim::OptimizerParamGroup> groups) const;
  // Collective, within recoverable().
  void add(std::span<const UpdateRule::NewGroup> groups);
  void reserve_state(std::size_t first_group);
  void check_groups_unchanged() const;

  // Options, for a meeting. Without `are_complete`, a rank that has joined cannot adopt them.
  std::string encode_options(torch::optim::OptimizerOptions& options, bool are_complete) const;
  void adopt_options(torch::optim::OptimizerOptions& options, const std::string& encoded) const;
  std::string describe_options(torch::optim::OptimizerOptions& options) const;
  [[noreturn]] void refuse_opaque_options(const char* receiver) const;

  void update(const Attendance& attendance, double schedule_factor, bool had_closure);

  std::shared_ptr<Engine> engine_;
  std::unique_ptr<UpdateRule> rule_;
  std::unique_ptr<torch::optim::OptimizerOptions> defaults_;
  OptionsType options_type_;
  Groups* groups_;
  std::vector<Known> known_;           // By group.
  std::vector<int> parameters_;        // Ascending.
  std::vector<std::size_t> group_of_;  // By parameter.
  ParticipantId id_ = 0;
  Schedule schedule_;
  std::int64_t step_count_ = 0;
};

}  // namespace lockstep::internal
