#pragma once

#include <functional>
#include <optional>
#include <type_traits>
#include <utility>

namespace torch::nn {
class Module;
}  // namespace torch::nn

namespace lockstep {

namespace internal {
void construct_deferred(const std::function<const torch::nn::Module&()>& construct);
}  // namespace internal

/// Builds a model that is too large for one rank: `deferred_init([&] { return Gpt(config); })`.
/// `factory` returns a module holder or a shared_ptr, and builds it on the CPU, on this thread.
///
/// Large parameters keep a record of how they were made instead of their values. fully_shard
/// replays the records one unit at a time, to the very weights that plain construction would have
/// given, and the random generator advances as it would have. Until then those parameters cannot be
/// used, so do any `to(dtype)` or initialisation inside `factory`, or after sharding. Not
/// collective.
template <typename Factory>
std::invoke_result_t<Factory> deferred_init(Factory&& factory) {
  std::optional<std::invoke_result_t<Factory>> model;
  internal::construct_deferred([&]() -> const torch::nn::Module& {
    return *model.emplace(std::forward<Factory>(factory)());
  });
  return *std::move(model);
}

}  // namespace lockstep
