#include "lockstep/fsdp/dispatch/fp8_product.h"

#include "lockstep/fsdp/libtorch/autograd_bridge.h"
#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/private_graph.h"
#include "lockstep/operators/fp8_linear.h"

namespace lockstep::internal {

at::Tensor run_in_fp8(const OperatorTraits& traits, std::span<const c10::IValue> arguments) {
  using Form = OperatorTraits::Product;
  if (traits.product == Form::kNone) return {};
  const bool is_addmm = traits.product == Form::kAddmm;
  const at::Tensor& given = arguments[is_addmm ? 2 : 1].toTensor();
  const std::optional<Fp8Scaling> scaling = fp8_scaling_of(given);
  if (!scaling || given.dim() != 2) return {};
  const at::Tensor& input = arguments[is_addmm ? 1 : 0].toTensor();
  const at::Tensor weight = traits.product == Form::kLinear ? given.t() : given;
  const std::optional<at::ScalarType> autocast = autocast_dtype(input.device().type());
  // libtorch says what is wrong with the others.
  if (!suits_fp8(input, weight) || (!autocast && input.dtype() != weight.dtype())) return {};

  // A backward that is split multiplies a gradient by the weight.
  at::Tensor result = fp8_product(autocast ? input.to(*autocast) : input, weight,
                                  scaling == Fp8Scaling::kPerRow, is_in_backward());
  if (is_addmm) {
    if (!arguments[4].toScalar().equal(1)) result = result.mul(arguments[4].toScalar());
    return arguments[3].toScalar().equal(0)
               ? result
               : result.add_(arguments[0].toTensor(), arguments[3].toScalar());
  }
  const bool has_bias = traits.product == Form::kLinear && arguments[2].isTensor() &&
                        arguments[2].toTensor().defined();
  return has_bias ? result.add_(arguments[2].toTensor()) : result;
}

}  // namespace lockstep::internal
