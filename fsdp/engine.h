#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "lockstep/collectives/world.h"
#include "lockstep/fsdp/backward_tracker.h"
#include "lockstep/fsdp/gradients.h"
#include "lockstep/fsdp/ledger.h"
#include "lockstep/fsdp/local_tensors.h"
#include "lockstep/fsdp/model_context.h"
#include "lockstep/fsdp/pager.h"
#include "lockstep/fsdp/placeholders.h"
#include "lockstep/fsdp/reducer.h"
#include "lockstep/fsdp/shard_options.h"

namespace lockstep::internal {

// One sharded model on one rank: its parts, and the meetings that concern it. Each meeting's work
// is a function that active and joined ranks both run. Callers hold the runtime's Lock.
//
// The sequencer owns the engine, since its shards must be served for as long as any rank uses the
// model. What create() returns stands for this rank's use: it keeps the world alive, and parameters
// and autograd refer to it weakly.
class Engine final : public Participant {
 public:
  // Collective.
  static std::shared_ptr<Engine> create(const World& world, const UnitPlan& plan,
                                        const ShardOptions& options, CallSite site);

  Engine(Runtime& runtime, const UnitPlan& plan, const Settings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;

  ModelContext& context() { return context_; }
  Runtime& runtime() const { return context_.runtime; }
  const Layout& layout() const { return context_.layout; }
  Pager& pager() { return pager_; }
  Ledger& ledger() { return ledger_; }
  BackwardTracker& tracker() { return tracker_; }
  Placeholders& placeholders() { return *placeholders_; }
  Gradients& gradients() { return gradients_; }
  LocalTensors& local_tensors() { return local_tensors_; }
  // Every name of every parameter and buffer. A tied one has several.
  std::vector<NamedTensor> names() const;
  ShardStats stats() const;

  // A parameter's master values, in one dimension. Other ranks serve this, as they do a gather.
  at::Tensor fetch(int parameter);

  // Meetings.
  void zero_grad(const std::vector<int>& parameters, CallSite site);
  void sync_gradients(CallSite site);
  at::Tensor clip_grad_norm(const std::vector<int>& parameters, double max_norm, CallSite site);
  at::Tensor full_gradient(int parameter, CallSite site);
  void set_divide_factor(std::optional<double> factor, CallSite site);
  // A range of a flat, whole and in master precision.
  at::Tensor read(int flat, const Range& range);
  // Replaces it with the first active rank's `values`.
  void write(int flat, const Range& range, const at::Tensor& values);

  // Gets those parameters that have a gradient.
  using Update = absl::FunctionRef<void(std::span<const Gradient>)>;
  // For the body of an optimizer's meeting. Lets `update` change the shards of `parameters`, and
  // clears their gradients. Returns false if the step was skipped for want of weight. With
  // `update_rounds`, it is `update` that keeps the rounded shards in step.
  bool step(const std::vector<int>& parameters, bool update_rounds, Update update);

  // For the body of a meeting. Lets `write` change any shard, and drops what was gathered.
  void overwrite_shards(absl::FunctionRef<void()> write);

  void attend(const Meeting& meeting, const RankSet& active) override;
  void serve(const Request& request) override;
  std::string describe(const Request& request) const override;
  void catch_up() override;
  void end_join(int last_joiner) override;

 private:
  enum class Call : std::uint32_t { kZeroGrad, kSync, kClip, kGradient, kDivide, kRead, kWrite };

  void take_over(const std::weak_ptr<Engine>& self);
  // Runs `write` on the compute stream, and then rounds the shards of the flats `to_round`.
  void change_shards(const char* label, const Uses& uses, const std::vector<int>& to_round,
                     absl::FunctionRef<void()> write);
  Meeting meeting(Call call, std::string arguments, const std::string& description) const;
  std::string describe(int flat, const Range& range) const;

  // No list stands for all parameters, which keeps the usual meeting small.
  std::vector<int> abbreviate(const std::vector<int>& parameters) const;
  std::vector<int> expand(std::vector<int> parameters) const;
  std::string describe(const std::vector<int>& parameters) const;

  // Holds a meeting whose work needs nothing but its arguments, and returns that work's result.
  at::Tensor hold(const Meeting& meeting, CallSite site);
  at::Tensor perform(const Meeting& meeting);
  at::Tensor assemble_master(int flat, const Range& range);
  void store(int index, const Range& range, const at::Tensor& values, const RankSet& active);

  ModelContext context_;
  LocalTensors local_tensors_;
  std::vector<NamedTensor> names_;
  Pager pager_;
  Reducer reducer_;
  Ledger ledger_;
  Gradients gradients_;
  BackwardTracker tracker_;
  std::unique_ptr<Placeholders> placeholders_;
};

// 0, 1, ..., count - 1.
std::vector<int> all_indices(int count);

}  // namespace lockstep::internal
