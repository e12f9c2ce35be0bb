#pragma once

#include <torch/arg.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep {

namespace internal {
class OptionsAccess;
}  // namespace internal

/// How fully_shard cuts a model into *units*, the groups of parameters that are gathered together.
///
/// A submodule becomes a unit if any of the rules below picks it. Each parameter belongs to the
/// innermost unit that holds all its uses; what is left forms the root unit. With no rule, the
/// whole model is one unit.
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

  /// Picks, innermost first, every submodule that has at least this many parameter elements not yet
  /// in a unit.
  TORCH_ARG(std::optional<std::int64_t>, min_unit_elements) = std::nullopt;

  /// The bytes of gathered parameters to keep at once, besides the root unit's. The default holds
  /// the two largest units: one in use, one on its way. Units in use are kept regardless.
  TORCH_ARG(std::optional<std::int64_t>, gather_budget_bytes) = std::nullopt;

  /// On a CPU, keeps freed tensors' memory for reuse, as libtorch does on CUDA. That spares each
  /// step its page faults. It affects the whole process for good, unless the program has installed
  /// an allocator of its own.
  TORCH_ARG(bool, cache_host_memory) = true;

 private:
  friend class internal::OptionsAccess;

  std::vector<UnitPredicate> predicates_;
  std::vector<std::shared_ptr<torch::nn::Module>> listed_;
};

}  // namespace lockstep
