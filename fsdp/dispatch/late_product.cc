#include "lockstep/fsdp/dispatch/late_product.h"

#include <ATen/ops/empty.h>

#include "lockstep/fsdp/dispatch/product.h"
#include "lockstep/fsdp/libtorch/links.h"
#include "lockstep/fsdp/libtorch/saved_tensors.h"
#include "lockstep/fsdp/libtorch/split_product.h"

namespace lockstep::internal {

at::Tensor run_with_late_weight(const OperatorTraits& traits,
                                std::span<const c10::IValue> arguments) {
  using Form = OperatorTraits::Product;
  if (traits.product == Form::kNone) return {};
  const bool is_addmm = traits.product == Form::kAddmm;
  const at::Tensor& input = arguments[is_addmm ? 1 : 0].toTensor();
  const at::Tensor& given = arguments[is_addmm ? 2 : 1].toTensor();
  if (!is_recorded(given) || given.dim() != 2 || input.dim() < 2 || !input.has_storage()) return {};
  const std::optional<Viewed> matrix = viewed_parameter(given);
  if (!matrix || !matrix->model->late->is_collecting) return {};
  if (is_addmm && !(arguments[3].toScalar().equal(1) && arguments[4].toScalar().equal(1)))
    return {};

  const bool is_linear = traits.product == Form::kLinear;
  const at::Tensor weight = is_linear ? given.t() : given;
  const auto put_off = [late = matrix->model->late, saved = SavedTensor(input),
                        weight](const at::Tensor& gradient) {
    const at::Tensor kept = saved.get().detach();
    late->pending.push_back({kept, weight, gradient.detach(), kept._version()});
    return at::Tensor();
  };
  // Only a full backward comes to this leaf, and no call of autograd::grad.
  const at::Tensor leaf = at::empty({0}, given.options()).requires_grad_();
  at::Tensor result = with_late_input(product_for_input(input, weight), leaf, put_off, take_turn());
  const bool has_bias =
      is_addmm || (is_linear && arguments[2].isTensor() && arguments[2].toTensor().defined());
  return has_bias ? result.add_(arguments[is_addmm ? 0 : 2].toTensor()) : result;
}

}  // namespace lockstep::internal
