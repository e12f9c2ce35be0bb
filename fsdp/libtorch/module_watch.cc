#include "lockstep/fsdp/libtorch/module_watch.h"

#include <torch/nn/module.h>
#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "lockstep/collectives/error.h"

namespace lockstep::internal {
namespace {

// Keeps something for as long as the memory that it has allocated.
template <typename T>
struct HoldingAllocator {
  using value_type = T;

  explicit HoldingAllocator(std::shared_ptr<void> held) : held(std::move(held)) {}
  template <typename Other>
  // NOLINTNEXTLINE(google-explicit-constructor)
  HoldingAllocator(const HoldingAllocator<Other>& other) : held(other.held) {}

  T* allocate(std::size_t count) { return std::allocator<T>().allocate(count); }
  void deallocate(T* memory, std::size_t count) { std::allocator<T>().deallocate(memory, count); }
  bool operator==(const HoldingAllocator&) const = default;

  std::shared_ptr<void> held;
};

// Expires with the module, even with one on the stack. That one is given an owner for a moment, and
// from then on has the only weak pointer to the owner's control block, which holds the token.
std::weak_ptr<void> lifetime_of(torch::nn::Module& module) {
  if (!module.weak_from_this().expired()) return module.weak_from_this();
  const auto token = std::make_shared<int>();
  const std::shared_ptr<torch::nn::Module> owner(
      &module, [](torch::nn::Module* /*kept*/) {}, HoldingAllocator<char>(token));
  return token;
}

[[noreturn]] void refuse(const char* kind, const std::string& name, const char* change) {
  throw Error(absl::StrCat(kind, " '", name, "' was ", change,
                           " after fully_shard, so the module and its shards no longer agree. "
                           "Change the module before sharding it. "
                           "To change one that has trained, save it, build and shard the new one, "
                           "and call load_weights with strict(false)"));
}

void require_same(const char* kind, const std::vector<NamedTensor>& sharded,
                  const std::vector<NamedTensor>& now) {
  const auto is_same = [](const NamedTensor& a, const NamedTensor& b) {
    return a.name == b.name && a.tensor.is_same(b.tensor);
  };
  if (std::ranges::equal(sharded, now, is_same)) return;
  std::map<std::string, at::Tensor> left;
  for (const NamedTensor& each : sharded) left.emplace(each.name, each.tensor);
  for (const NamedTensor& each : now) {
    const auto before = left.extract(each.name);
    if (!before) refuse(kind, each.name, "added");
    if (!before.mapped().is_same(each.tensor)) refuse(kind, each.name, "replaced");
  }
  if (!left.empty()) refuse(kind, left.begin()->first, "removed");
}

}  // namespace

ModuleWatch::ModuleWatch(Look look)
    : look_(std::move(look)), sharded_(look_(true).value_or(Tensors())) {}

void ModuleWatch::require_same_parameters() const {
  if (const std::optional<Tensors> now = look_(false))
    require_same("parameter", sharded_.parameters, now->parameters);
}

void ModuleWatch::require_same_tensors() const {
  const std::optional<Tensors> now = look_(true);
  if (!now) return;
  require_same("parameter", sharded_.parameters, now->parameters);
  require_same("buffer", sharded_.buffers, now->buffers);
}

ModuleWatch watch_module(torch::nn::Module& module) {
  return ModuleWatch([&module, alive = lifetime_of(module)](
                         bool with_buffers) -> std::optional<ModuleWatch::Tensors> {
    const std::shared_ptr<void> held = alive.lock();
    // One that has been moved from is empty.
    if (!held || (module.children().empty() && module.parameters().empty())) return std::nullopt;
    return {
        {parameters_of(module), with_buffers ? buffers_of(module) : std::vector<NamedTensor>()}};
  });
}

}  // namespace lockstep::internal
