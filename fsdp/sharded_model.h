#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <cstdint>
#include <functional>
#include "lockstep/collectives/call_site.h"
#include "lockstep/collectives/world.h"
#include "lockstep/fsdp/shard_options.h"
#include "lockstep/fsdp/shard_stats.h"

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace lockstep {

namespace internal {
class Engine;
class ModelAccess;
class RawAccess;
}  // namespace internal

/// While it lives, some parameters are whole on this rank and their memory can be read directly:
/// by data_ptr(), an accessor or torch::save. Write through tensor
/// operators only; a write through a pointer fails the world when the scope ends. Steps and loads
/// are refused inside a scope.
class [[nodiscard]] UnshardScope {
 public:
  UnshardScope(UnshardScope&& other) noexcept;
  UnshardScope& operator=(UnshardScope&& other) noexcept;
  UnshardScope(const UnshardScope&) = delete;
  UnshardScope& operator=(const UnshardScope&) = delete;
  ~UnshardScope();

  /// After unshard_async(), waits for the parameters, and only then allows direct access.
  void wait();

 private:
  friend class ShardedModel;
  explicit UnshardScope(std::unique_ptr<internal::RawAccess> access);

  std::unique_ptr<internal::RawAccess> access_;
};

/// While it lives, no unit of a model is evicted once it has been gathered, so that generation or a
/// rollout gathers each only once. A step, a load or reshard() still drops them all.
class [[nodiscard]] KeepGatheredScope {
 public:
  KeepGatheredScope(KeepGatheredScope&&) noexcept = default;
  KeepGatheredScope& operator=(KeepGatheredScope&&) noexcept = default;
  KeepGatheredScope(const KeepGatheredScope&) = delete;
  KeepGatheredScope& operator=(const KeepGatheredScope&) = delete;
  ~KeepGatheredScope() = default;

 private:
  friend class ShardedModel;
  explicit KeepGatheredScope(std::shared_ptr<void> keeper) : keeper_(std::move(keeper)) {}

  std::shared_ptr<void> keeper_;
};

/// The sharded state of a module. A cheap handle: keep it, a copy or its optimizer for as long as
/// the module is used.
///
/// The module is called as before. Forward and backward are not collective: each rank may run any
/// part of the model, any number of times, and the others serve it; only teammates must do alike.
/// Writing a parameter with a tensor operator is collective, and all ranks keep the first active
/// rank's result. A parameter's grad() is a placeholder that throws when read. Module::zero_grad()
/// is collective, and takes effect at the next backward or collective call.
class ShardedModel {
 public:
  /// Runs backward on a loss that is a *sum* over `weight` items, such as tokens. The next step
  /// uses the gradient of the mean over all items of all ranks and calls; if there were none, it is
  /// skipped. The weight also counts for any other sharded model that this loss reaches. Not
  /// collective. Within one step, use either this or plain backward(). If it throws, its weight
  /// does not count.
  void backward(const at::Tensor& loss, double weight) const;

  /// With false, backward keeps whole gradients on this rank and does not reduce them, which trades
  /// memory for traffic when accumulating. Clipping, stepping and sync_gradients() reduce whatever
  /// was kept. Not collective.
  void set_requires_gradient_sync(bool sync) const;

  /// With false, backward reduces gradients among the ranks that share one copy of the model, but
  /// not between replicas. A later backward with true, or else the step, makes up for it. Not
  /// collective.
  void set_requires_all_reduce(bool all_reduce) const;

  /// With false, the end of a backward evicts nothing, which saves gathers when accumulating. Not
  /// collective.
  void set_reshard_after_backward(bool reshard) const;

  /// When the unit at `path` is reached, prefetches the units at `next`, in that order and
  /// regardless of the budget, in place of whichever came next last time. Not collective.
  void set_forward_prefetch(const std::string& path, const std::vector<std::string>& next) const;
  void set_backward_prefetch(const std::string& path, const std::vector<std::string>& next) const;

  /// Collective. Divides the gradients of plain backwards by `factor`, not by a number of ranks,
  /// whatever JoinOptions say. With nullopt, restores the default.
  void set_gradient_divide_factor(std::optional<double> factor,
                                  CallSite site = CallSite::current()) const;

  /// Collective. Finishes reducing all gradients. Clipping and stepping do this by themselves.
  void sync_gradients(CallSite site = CallSite::current()) const;

  /// Collective. Scales the gradients so that their L2 norm is at most `max_norm`, which may be
  /// infinity. Returns the norm before that, as a double scalar on world().device(). If it is not
  /// finite, the next step changes no parameter and no optimizer state.
  at::Tensor clip_grad_norm_(double max_norm, CallSite site = CallSite::current()) const;

  /// Collective. The same, for some of the parameters.
  at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                             CallSite site = CallSite::current()) const;
  /// Collective. The same two, for any p-norm with p > 0, infinity included.
  at::Tensor clip_grad_norm_(double max_norm, double norm_type,
                             CallSite site = CallSite::current()) const;
  at::Tensor clip_grad_norm_(const std::vector<at::Tensor>& parameters, double max_norm,
                             double norm_type, CallSite site = CallSite::current()) const;

  /// Collective. Clamps each element of the gradients, of all parameters or of some, to ±`limit`.
  void clip_grad_value_(double limit, CallSite site = CallSite::current()) const;
  void clip_grad_value_(const std::vector<at::Tensor>& parameters, double limit,
                        CallSite site = CallSite::current()) const;

  /// Collective. If the parameter has a gradient, calls `edit` on each active rank with what
  /// full_gradient() would return, to change in place. The next step uses the first active rank's
  /// result.
  void edit_gradient(const at::Tensor& parameter, const std::function<void(at::Tensor&)>& edit,
                     CallSite site = CallSite::current()) const;

  /// Collective. Discards the gradients of all parameters.
  void zero_grad(CallSite site = CallSite::current()) const;

  /// Collective. Moves the master values of each parameter the fraction `weight` of the way to its
  /// namesake in `end`: a moving average, a soft update, or with 1 a copy. If both models are
  /// sharded alike, nothing is sent. Buffers and ignored parameters stay as they are, and integers
  /// are copied.
  void lerp_(const ShardedModel& end, double weight, CallSite site = CallSite::current()) const;

  /// Context parallelism. Given a tensor that is the same on all teammates, such as a batch of
  /// tokens, returns one of the same shape, of which each rank along the mesh's "context" has a
  /// stretch of `dimension`. Whatever is computed from it is cut likewise. The length need not
  /// divide. Without a context, or with fewer tokens than ranks, it returns `whole`. Not
  /// collective.
  at::Tensor cut_tokens(const at::Tensor& whole, std::int64_t dimension) const;

  /// Gathers the whole model, or the units that hold `parameters`. Not collective.
  UnshardScope unshard() const;
  UnshardScope unshard(const std::vector<at::Tensor>& parameters) const;

  /// The same, but it only starts the gathers. Operators may use the parameters at once.
  UnshardScope unshard_async(const std::vector<at::Tensor>& parameters) const;

  /// Not collective.
  KeepGatheredScope keep_gathered() const;
  /// Evicts every unit that no UnshardScope holds. Not collective.
  void reshard() const;

  /// A copy of a parameter's master values, which mixed precision has not rounded. Not collective.
  at::Tensor full_parameter(const at::Tensor& parameter) const;
  /// Collective. A copy of the gradient that the next step would use, or an undefined tensor.
  at::Tensor full_gradient(const at::Tensor& parameter, CallSite site = CallSite::current()) const;
  /// Copies the master values and this rank's buffers, by name, into an unsharded module of the
  /// same architecture, on any device. Other threads may then use that one. LoRA's updates are
  /// added to
  /// their weights. Not collective.
  void snapshot_into(torch::nn::Module& plain) const;

  /// The module's parameters, tied ones once, without ignored ones.
  std::vector<at::Tensor> parameters() const;
  const World& world() const { return world_; }
  ShardStats stats() const;
  /// A table of the units, their dtypes and the bytes that this rank holds for each.
  std::string summary() const;

 private:
  friend class internal::ModelAccess;
  ShardedModel(World world, std::shared_ptr<internal::Engine> engine);

  World world_;
  std::shared_ptr<internal::Engine> engine_;
};

/// Collective over the team, if the tensor is cut. An ordinary tensor with its values, whose memory
/// can be read. It is differentiable. Any other tensor is returned as it is.
at::Tensor whole(const at::Tensor& tensor);

/// Collective, over all ranks: none may have joined. Shards `module` in place, and moves it to
/// world.device(). Every rank must have built the same architecture; all then hold rank 0's
/// parameters and buffers. Call it once, on the whole model, and add or replace nothing afterwards:
/// steps, saves and loads would refuse. Bad options throw an Error and leave the module unsharded;
/// a later failure, such as a full disk, fails the world.
[[nodiscard]] ShardedModel fully_shard(torch::nn::Module& module, const World& world,
                                       const ShardOptions& options = {},
                                       CallSite site = CallSite::current());

/// Collective, likewise. The same, for a TorchScript module. Choose its units by name or by size.
/// It turns off the JIT's kernel fusion for the whole process, as a fused kernel would bypass
/// gathering.
[[nodiscard]] ShardedModel fully_shard(torch::jit::Module& module, const World& world,
                                       const ShardOptions& options = {},
                                       CallSite site = CallSite::current());

}  // namespace lockstep
