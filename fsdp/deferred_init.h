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
void construct_deferred(const std::function<const torch::nn::Module&()>& construct,
                        bool is_for_load);

template <typename Factory>
std::invoke_result_t<Factory> build_deferred(Factory&& factory, bool is_for_load) {
  std::optional<std::invoke_result_t<Factory>> model;
  const auto construct = [&]() -> const torch::nn::Module& {
    return *model.emplace(std::forward<Factory>(factory)());
  };
  construct_deferred(construct, is_for_load);
  return *std::move(model);
}

}  // namespace internal

/// Builds a model that is too large for one rank: `deferred_init([&] { return Gpt(config); })`.
/// `factory` returns a module holder or a shared_ptr, and builds it on the CPU, on this thread.
///
/// Large parameters keep a record of how they were made instead of their values. fully_shard
/// deals the records to the ranks and replays them, to the very weights that plain construction
/// would have given, and the random generator advances as it would have. Until then those
/// parameters cannot be used, so do any `to(dtype)` or initialisation inside `factory`, or after
/// sharding. Not collective.
template <typename Factory>
std::invoke_result_t<Factory> deferred_init(Factory&& factory) {
  return internal::build_deferred(std::forward<Factory>(factory), /*is_for_load=*/false);
}

/// The same, for a model whose weights will come from load_weights or a Checkpointer. It draws no
/// large parameter's `normal_`, `uniform_`, `randn` or `rand`, unless the constructor does more
/// with it than elementwise arithmetic and casts. Using the sharded model before a load throws.
/// What the first load does not fill, such as a new head, then gets the values that plain
/// construction would have given. Not collective.
template <typename Factory>
std::invoke_result_t<Factory> deferred_load(Factory&& factory) {
  return internal::build_deferred(std::forward<Factory>(factory), /*is_for_load=*/true);
}

}  // namespace lockstep
