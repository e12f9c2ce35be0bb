// SwiGLU and GeGLU.
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <tuple>

#include "lockstep/kernels/layer_kernels.h"
#include "lockstep/operators/common.h"
#include "lockstep/operators/fused.h"

namespace lockstep {
namespace internal {
namespace {

namespace autograd = torch::autograd;
using kernels::Activation;

Requirements requirements_of(Activation activation) {
  return Requirements(activation == Activation::kSilu ? "swiglu" : "geglu");
}

std::tuple<at::Tensor, at::Tensor> gradients_of(const at::Tensor& gradient, const at::Tensor& gate,
                                                const at::Tensor& up, std::int64_t activation) {
  at::Tensor to_gate = at::empty_like(gate, at::MemoryFormat::Contiguous);
  at::Tensor to_up = at::empty_like(to_gate);
  kernels::gated_backward(to_gate, to_up, static_cast<Activation>(activation),
                          gradient.contiguous(), gate.contiguous(), up.contiguous());
  return {to_gate, to_up};
}

struct Gated : autograd::Function<Gated> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& up, std::int64_t activation) {
    context->save_for_backward({gate, up});
    context->saved_data["activation"] = activation;
    at::Tensor out = at::empty_like(gate, at::MemoryFormat::Contiguous);
    kernels::gated(out, static_cast<Activation>(activation), gate.contiguous(), up.contiguous());
    return out;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const autograd::variable_list saved = context->get_saved_variables();
    const std::int64_t activation = context->saved_data["activation"].toInt();
    requirements_of(static_cast<Activation>(activation)).first_derivative();
    auto [to_gate, to_up] = dispatch<gradients_of>("lockstep::gated_backward", gradients[0],
                                                   saved[0], saved[1], activation);
    return {to_gate, to_up, {}};
  }
};

at::Tensor apply_gate(const at::Tensor& gate, const at::Tensor& up, std::int64_t activation) {
  // Only now has mixed precision made its casts.
  requirements_of(static_cast<Activation>(activation))(
      gate.sizes() == up.sizes() && gate.dtype() == up.dtype(),
      "gate and up of one shape and dtype, not ", gate.dtype(), gate.sizes(), " and ", up.dtype(),
      up.sizes());
  return Gated::apply(gate, up, activation);
}

at::Tensor gated(const at::Tensor& gate, const at::Tensor& up, Activation activation) {
  requirements_of(activation).floating({{"gate", gate}, {"up", up}});
  return dispatch<apply_gate>("lockstep::gated", gate, up, static_cast<std::int64_t>(activation));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("gated(Tensor gate, Tensor up, int activation) -> Tensor", apply_gate);
  library.def("gated_backward", gradients_of);
}

}  // namespace internal

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  return internal::gated(gate, up, internal::Activation::kSilu);
}

at::Tensor geglu(const at::Tensor& gate, const at::Tensor& up, std::string_view approximate) {
  using internal::Activation;
  internal::requirements_of(Activation::kGelu)(approximate == "none" || approximate == "tanh",
                                               "'none' or 'tanh' for approximate, not '",
                                               approximate, "'");
  return internal::gated(gate, up,
                         approximate == "tanh" ? Activation::kTanhGelu : Activation::kGelu);
}

}  // namespace lockstep
