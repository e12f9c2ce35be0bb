#include "lockstep/fsdp/libtorch/private_graph.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "lockstep/fsdp/libtorch/saved_tensors.h"

namespace lockstep::internal {
namespace {

namespace autograd = torch::autograd;

void set_autocast(c10::DeviceType device, bool is_enabled, at::ScalarType dtype) {
  at::autocast::set_autocast_enabled(device, is_enabled);
  at::autocast::set_autocast_dtype(device, dtype);
}

}  // namespace

std::optional<at::ScalarType> autocast_dtype(c10::DeviceType device) {
  if (!at::autocast::is_autocast_enabled(device)) return std::nullopt;
  return at::autocast::get_autocast_dtype(device);
}

at::Tensor run_privately(const std::function<at::Tensor()>& function, bool records,
                         c10::DeviceType device, std::optional<at::ScalarType> autocast) {
  const at::ScalarType usual = at::autocast::get_autocast_dtype(device);
  const absl::Cleanup restore = [device, usual,
                                 was_enabled = at::autocast::is_autocast_enabled(device),
                                 cached = at::autocast::is_autocast_cache_enabled()] {
    set_autocast(device, was_enabled, usual);
    at::autocast::set_autocast_cache_enabled(cached);
  };
  set_autocast(device, autocast.has_value(), autocast.value_or(usual));
  at::autocast::set_autocast_cache_enabled(false);
  const c10::AutoGradMode mode(records);
  const SavedTensorHooks::Suspension no_hooks;
  return function();
}

bool depends_only_on(const at::Tensor& result, const std::vector<at::Tensor>& leaves) {
  if (!result.requires_grad()) return true;
  std::set<const autograd::Node*> seen{nullptr};
  for (const at::Tensor& leaf : leaves)
    seen.insert(autograd::impl::try_get_grad_accumulator(leaf).get());
  const autograd::Edge root = autograd::impl::gradient_edge(result);
  for (std::vector<const autograd::Node*> open{root.function.get()}; !open.empty();) {
    const autograd::Node* node = open.back();
    open.pop_back();
    if (!seen.insert(node).second) continue;
    if (node->next_edges().empty()) return false;
    for (const autograd::Edge& edge : node->next_edges()) open.push_back(edge.function.get());
  }
  return true;
}

std::vector<at::Tensor> differentiate(const at::Tensor& result, const at::Tensor& gradient,
                                      const std::vector<at::Tensor>& leaves) {
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&state, before = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(before);
  };
  state.set_multithreading_enabled(false);
  const SavedTensorHooks::Suspension no_hooks;
  std::vector<at::Tensor> gradients(leaves.size());
  if (result.requires_grad())
    gradients = autograd::grad({result}, leaves, {gradient}, /*retain_graph=*/false,
                               /*create_graph=*/false, /*allow_unused=*/true);
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = at::zeros(leaves[i].sizes(), leaves[i].options());
  }
  return gradients;
}

}  // namespace lockstep::internal
