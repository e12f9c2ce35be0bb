#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/fused.h"

namespace lockstep {
namespace internal {
namespace {

namespace autograd = torch::autograd;

const Requirements kRequire("rope");

at::Tensor turn(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin,
                bool is_inverse);

// A rotation's gradient is the rotation back.
struct Rope : autograd::Function<Rope> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& cos, const at::Tensor& sin, bool is_inverse) {
    context->save_for_backward({cos, sin});
    const at::ScalarType wide = kernels::wide_dtype(input.scalar_type());
    at::Tensor out = at::empty_like(input, at::MemoryFormat::Contiguous);
    kernels::rope(out, input.contiguous(), cos.to(wide).contiguous(), sin.to(wide).contiguous(),
                  is_inverse);
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    kRequire.first_derivative();
    return {dispatch<turn>("lockstep::rope", gradients[0], saved[0], saved[1], true), {}, {}, {}};
  }
};

at::Tensor turn(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin,
                bool is_inverse) {
  return Rope::apply(input, cos, sin, is_inverse);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("rope(Tensor input, Tensor cos, Tensor sin, bool is_inverse) -> Tensor", turn);
}

}  // namespace internal

at::Tensor rope(const at::Tensor& input, const at::Tensor& cos, const at::Tensor& sin) {
  const internal::Requirements& require = internal::kRequire;
  require.floating({{"input", input}, {"cos", cos}, {"sin", sin}});
  require(input.dim() == 4 && input.size(3) % 2 == 0,
          "an input of [batch, length, heads, size] with an even size, not ", input.sizes());
  const bool is_by_row = cos.dim() == 3 && (cos.size(0) == input.size(0) || cos.size(0) == 1);
  require((cos.dim() == 2 || is_by_row) && cos.size(-2) == input.size(1) &&
              2 * cos.size(-1) == input.size(3) && sin.sizes() == cos.sizes(),
          "cos and sin of [length, size / 2] or [batch, length, size / 2] for an input of ",
          input.sizes(), ", not ", cos.sizes(), " and ", sin.sizes());
  require(!c10::GradMode::is_enabled() || !(cos.requires_grad() || sin.requires_grad()),
          "cos and sin that do not require grad");
  return internal::dispatch<internal::turn>("lockstep::rope", input, cos, sin, false);
}

}  // namespace lockstep
