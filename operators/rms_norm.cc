#include <ATen/ops/empty_like.h>
#include <ATen/ops/rms_norm.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <cmath>
#include <tuple>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/fused.h"

namespace lockstep {
namespace internal {
namespace {

namespace autograd = torch::autograd;

const Requirements kRequire("rms_norm");

std::tuple<at::Tensor, at::Tensor> gradients_of(const at::Tensor& gradient, const at::Tensor& input,
                                                const at::Tensor& weight, double eps,
                                                bool wants_weight) {
  at::Tensor to_input = at::empty_like(input, at::MemoryFormat::Contiguous);
  return {to_input, kernels::rms_norm_backward(to_input, gradient.contiguous(), input.contiguous(),
                                               weight.contiguous(), eps, wants_weight)};
}

struct RmsNormOnCpu : autograd::Function<RmsNormOnCpu> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double eps) {
    context->save_for_backward({input, weight});
    context->saved_data["eps"] = eps;
    at::Tensor out = at::empty_like(input, at::MemoryFormat::Contiguous);
    kernels::rms_norm(out, input.contiguous(), weight.contiguous(), eps);
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    kRequire.first_derivative();
    auto [to_input, to_weight] =
        dispatch<gradients_of>("lockstep::rms_norm_backward", gradients[0], saved[0], saved[1],
                               context->saved_data["eps"].toDouble(), context->needs_input_grad(1));
    return {to_input, to_weight, {}};
  }
};

at::Tensor normalise(const at::Tensor& input, const at::Tensor& weight, double eps) {
  const at::ScalarType dtype = c10::promoteTypes(input.scalar_type(), weight.scalar_type());
  const at::Tensor x = input.to(dtype);
  const at::Tensor scale = weight.to(dtype);
  if (input.numel() == 0) return x.mul(scale).to(input.scalar_type());
  return (input.is_cpu() ? RmsNormOnCpu::apply(x, scale, eps)
                         : at::rms_norm(x, weight.sizes(), scale, eps))
      .to(input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("rms_norm(Tensor input, Tensor weight, float eps) -> Tensor", normalise);
  library.def("rms_norm_backward", gradients_of);
}

}  // namespace internal

at::Tensor rms_norm(const at::Tensor& input, const at::Tensor& weight, double eps) {
  const internal::Requirements& require = internal::kRequire;
  require.floating({{"input", input}, {"weight", weight}});
  require(input.dim() > 0 && weight.dim() == 1 && weight.size(0) == input.size(-1),
          "an input of [..., width] and a weight of [width], not ", input.sizes(), " and ",
          weight.sizes());
  require(std::isfinite(eps) && eps >= 0, "an eps of 0 or more, not ", eps);
  return internal::dispatch<internal::normalise>("lockstep::rms_norm", input, weight, eps);
}

}  // namespace lockstep
