#include "lockstep/fsdp/libtorch/split_product.h"

#include "lockstep/fsdp/libtorch/paged_storage.h"
#include "lockstep/fsdp/libtorch/saved_tensors.h"
#include "lockstep/operators/fp8_linear.h"

namespace lockstep::internal {
namespace {

// That of the product itself, under autocast or a policy that widens results.
at::ScalarType narrower_of(const at::Tensor& weight, const at::Tensor& gradient) {
  return weight.itemsize() <= gradient.itemsize() ? weight.scalar_type() : gradient.scalar_type();
}

}  // namespace

at::Tensor product_for_input(const at::Tensor& input, const at::Tensor& weight) {
  return linked(input.detach().matmul(weight.detach()), input,
                [saved = SavedTensor(weight)](const at::Tensor& gradient) {
                  const at::Tensor matrix = saved.get();
                  const at::ScalarType dtype = narrower_of(matrix, gradient);
                  return gradient.to(dtype).matmul(matrix.to(dtype).t());
                });
}

at::Tensor weight_gradient(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& gradient) {
  if (const auto scaling = fp8_scaling_of(weight); scaling && suits_fp8(input, weight))
    return fp8_weight_gradient(input, weight, gradient, scaling == Fp8Scaling::kPerRow);
  const at::ScalarType dtype = narrower_of(weight, gradient);
  const at::Tensor rows = input.reshape({-1, input.size(-1)}).to(dtype);
  const at::Tensor to_rows = gradient.reshape({-1, gradient.size(-1)}).to(dtype);
  // In the order of the weight's memory.
  return weight.stride(0) == 1 ? to_rows.t().mm(rows).t() : rows.t().mm(to_rows);
}

}  // namespace lockstep::internal
