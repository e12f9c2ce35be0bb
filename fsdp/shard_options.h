#pragma once

#include <c10/core/ScalarType.h>
#include <torch/arg.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/collectives/mesh.h"
#include "lockstep/fsdp/custom_collectives.h"
#include "lockstep/fsdp/fp8_options.h"
#include "lockstep/fsdp/lora_options.h"
#include "lockstep/fsdp/pipeline_plan.h"
#include "lockstep/fsdp/tensor_parallel_plan.h"
#include "lockstep/offload/offload_policy.h"

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep {

namespace internal {
class OptionsAccess;
}  // namespace internal

/// What is sharded. All give the same gradients, up to rounding.
enum class Strategy : std::uint8_t {
  kZero3,  ///< Parameters, gradients and optimizer state.
  kZero2,  ///< Gradients and optimizer state. Parameters stay gathered from step to step.
  kZero1,  ///< Optimizer state. Gradients stay whole too, and are reduced once, at the step.
  kDdp,    ///< Nothing. Gradients are all-reduced during backward.
};

/// The dtypes in which a unit computes and communicates. Shards, their gradients and optimizer
/// state stay in float, or in double if the parameters were. Frozen half-precision parameters stay
/// so. Buffers and integers are never cast.
struct MixedPrecisionPolicy {
  /// Of the gathered parameters, and so of the module's own from now on. By default, as they are.
  TORCH_ARG(std::optional<c10::ScalarType>, param_dtype) = std::nullopt;
  /// Of gradients while they are summed over ranks. By default float, or double if `param_dtype`
  /// is. Sums over backwards are never made in half precision. fp16 is only how
  /// they travel among shards: sums are made in float, and replicas exchange float.
  TORCH_ARG(std::optional<c10::ScalarType>, reduce_dtype) = std::nullopt;
  /// Of the results of operators that use the unit's parameters. By default, as they come.
  TORCH_ARG(std::optional<c10::ScalarType>, output_dtype) = std::nullopt;
  /// Casts those operators' other floating-point inputs to `param_dtype`. A normalisation whose
  /// arguments differ in dtype instead computes in float, and returns its input's dtype.
  TORCH_ARG(bool, cast_forward_inputs) = true;
  /// Linear layers multiply in FP8, forward and backward. Their inputs and results stay in
  /// `param_dtype`.
  TORCH_ARG(std::optional<Fp8Options>, fp8) = std::nullopt;
};

/// Settings for some units, in place of those of ShardOptions. Setting either reshard option
/// replaces both.
struct UnitOptions {
  TORCH_ARG(std::optional<MixedPrecisionPolicy>, mixed_precision) = std::nullopt;
  TORCH_ARG(std::optional<bool>, reshard_after_forward) = std::nullopt;
  TORCH_ARG(std::optional<int>, reshard_group_size) = std::nullopt;
};

/// How fully_shard cuts a model into *units*, the groups of parameters that are gathered together,
/// and how it treats them. All ranks must choose alike.
///
/// A submodule becomes a unit if any of the rules below picks it. Each parameter belongs to the
/// innermost unit that holds all its uses; what is left forms the root unit. With no rule, the
/// whole model is one unit under ZeRO-3; the other strategies take a min_unit_elements of 2^20.
///
/// A *pattern* matches dotted paths such as "h.0". `*` stands for any text without a dot; `?`,
/// `[0-3]` and `\` work as in a shell. The root's path is empty.
class ShardOptions {
 public:
  /// Given a submodule's dotted path and the submodule itself.
  using UnitPredicate = std::function<bool(const std::string&, const torch::nn::Module&)>;

  /// Picks every submodule of these types: `units<BlockImpl>()`.
  template <typename... ModuleImpls>
  ShardOptions& units() {
    return units([](const std::string& /*path*/, const auto& module) {
      return (... || (dynamic_cast<const ModuleImpls*>(&module) != nullptr));
    });
  }

  /// Picks every submodule that `predicate` accepts.
  ShardOptions& units(UnitPredicate predicate) {
    predicates_.push_back(std::move(predicate));
    return *this;
  }

  /// Picks these submodules: `units({model->encoder.ptr(), model->decoder.ptr()})`.
  ShardOptions& units(const std::vector<std::shared_ptr<torch::nn::Module>>& modules) {
    listed_.insert(listed_.end(), modules.begin(), modules.end());
    return *this;
  }

  /// Picks every submodule whose path matches: `units_named("h.*")`. This works for TorchScript
  /// too.
  ShardOptions& units_named(std::string pattern) {
    patterns_.push_back(std::move(pattern));
    return *this;
  }

  /// Sets what `options` has for the units whose path matches. Later calls take precedence.
  ShardOptions& unit_options(std::string pattern, const UnitOptions& options) {
    overrides_.emplace_back(std::move(pattern), options);
    return *this;
  }

  /// Picks, innermost first, every submodule that has at least this many parameter elements not yet
  /// in a unit.
  TORCH_ARG(std::optional<std::int64_t>, min_unit_elements) = std::nullopt;

  /// Left as they are: not sharded, moved or reduced.
  TORCH_ARG(std::vector<at::Tensor>, ignored_parameters) = {};

  TORCH_ARG(Strategy, strategy) = Strategy::kZero3;
  /// Shards along the dimension "shard" and replicates along "replicate" (HSDP). By default, shards
  /// over the whole world. Ranks that differ along "pipeline", "context" and "tensor" alone are a
  /// *team*: they take one batch. Those of one stage take one path and one random seed. "context"
  /// must come straight after "shard", or under Strategy::kDdp after "replicate".
  TORCH_ARG(std::optional<Mesh>, mesh) = std::nullopt;
  /// Without a dimension "tensor", it is only checked.
  TORCH_ARG(std::optional<TensorParallelPlan>, tensor_parallel) = std::nullopt;
  /// For a Pipeline. Without a dimension "pipeline", each rank runs all of its layers.
  TORCH_ARG(std::optional<PipelinePlan>, pipeline) = std::nullopt;
  /// Spreads the experts of each Experts layer over this many consecutive ranks of those that share
  /// a
  /// copy of the stage: shard x context x tensor, which it must divide. Each expert is sharded over
  /// the rest. Above 1, each such layer is a unit, with the options of the unit around it.
  TORCH_ARG(int, expert_parallel) = 1;
  TORCH_ARG(MixedPrecisionPolicy, mixed_precision) = {};
  /// A CPUOffloadPolicy or an NVMeOffloadPolicy. By default, everything stays on the device.
  TORCH_ARG(OffloadPolicy, offload) = {};

  /// Freezes the model, and trains low-rank adapters. They become parameters of a C++ module; of a
  /// TorchScript one, only ShardedModel::parameters() has them.
  TORCH_ARG(std::optional<LoraOptions>, lora) = std::nullopt;

  /// With false, units stay gathered from forward to backward. By default, only the root does, and
  /// only `unit_options` changes that. True needs Strategy::kZero3.
  TORCH_ARG(std::optional<bool>, reshard_after_forward) = std::nullopt;
  /// After a unit's first gather in a step, it is kept sharded over this many consecutive ranks, so
  /// that later gathers stay among them, on one host for instance. It must divide the shard
  /// dimension, and needs Strategy::kZero3.
  TORCH_ARG(std::optional<int>, reshard_group_size) = std::nullopt;

  /// The bytes of gathered parameters to keep at once, besides those of units that stay gathered.
  /// The default holds the two largest units: one in use, one on its way. Units in use are kept
  /// regardless. It needs Strategy::kZero3.
  TORCH_ARG(std::optional<std::int64_t>, gather_budget_bytes) = std::nullopt;

  /// These replace ShardGroup::all_gather for parameters, and ShardGroup::reduce_scatter for
  /// gradients. Strategy::kDdp has neither, and refuses them.
  TORCH_ARG(CustomCollective, custom_all_gather) = nullptr;
  TORCH_ARG(CustomCollective, custom_reduce_scatter) = nullptr;
  /// May change this rank's part of each reduce-scatter's sum, before replicas add theirs up and
  /// before any division.
  TORCH_ARG(CustomCollective, reduce_hook) = nullptr;

  /// On a CPU, keeps freed tensors' memory for reuse, as libtorch does on CUDA. That spares each
  /// step its page faults. It affects the whole process for good, unless the program has installed
  /// an allocator of its own.
  TORCH_ARG(bool, cache_host_memory) = true;

 private:
  friend class internal::OptionsAccess;

  std::vector<UnitPredicate> predicates_;
  std::vector<std::shared_ptr<torch::nn::Module>> listed_;
  std::vector<std::string> patterns_;
  std::vector<std::pair<std::string, UnitOptions>> overrides_;
};

}  // namespace lockstep
