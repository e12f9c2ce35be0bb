// Operators that a GPU has in another form than the CPU: fused kernels, and cuDNN's.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <array>
#include <optional>
#include <span>
#include <tuple>

#include "lockstep/tests/stand_in/gpu.h"
#include "lockstep/tests/stand_in/tensors.h"

namespace lockstep::stand_in {
namespace {

using OptionalTensor = std::optional<at::Tensor>;
using TensorPair = std::tuple<at::Tensor, at::Tensor>;

// One launch each way, where CUDA has a fused kernel and the CPU's can play its part.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const OptionalTensor& mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool groups_queries) {
  const bool is_half = at::isReducedFloatingType(query.scalar_type());
  const bool has_kernel =
      query.dim() == 4 &&
      (is_half || (query.scalar_type() == at::kFloat && query.size(1) == key.size(1)));
  if (has_kernel && dropout == 0 && !mask) {
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0,
                                                                       is_causal, {}, scale));
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, mask, dropout,
                                                            is_causal, {}, scale, groups_queries));
}

// On the host, in double.
at::Tensor read(const at::Tensor& tensor) {
  return use(tensor, /*writes=*/false, "RMS norm").to(at::kDouble);
}

at::Tensor write(const at::Tensor& values, at::ScalarType dtype) {
  return result_on_device(values.to(dtype).contiguous(), "RMS norm");
}

TensorPair rms_norm(const at::Tensor& input, at::IntArrayRef shape, const OptionalTensor& weight,
                    std::optional<double> eps) {
  TORCH_CHECK(shape.size() == 1 && weight && eps, "the stand-in GPU lacks this kind of RMS norm");
  TORCH_CHECK(weight->dtype() == input.dtype(), "CUDA's fused RMS norm takes one dtype");
  const c10::DeviceGuard guard(input.device());
  const Gpu::Handle gpu = Gpu::get();
  gpu->launch();
  const at::Tensor x = read(input);
  const at::Tensor scale = x.square().mean(-1, /*keepdim=*/true).add(*eps).rsqrt();
  return {write(x.mul(scale).mul(read(*weight)), input.scalar_type()),
          write(scale, c10::promoteTypes(input.scalar_type(), at::kFloat))};
}

TensorPair rms_norm_backward(const at::Tensor& gradient, const at::Tensor& input,
                             at::IntArrayRef shape, const at::Tensor& scale,
                             const OptionalTensor& weight, std::array<bool, 2> wanted) {
  const c10::DeviceGuard guard(input.device());
  const Gpu::Handle gpu = Gpu::get();
  gpu->launch();
  const at::Tensor normed = read(input).mul(read(scale));
  const at::Tensor weighted = read(gradient).mul(read(weight.value()));
  const at::Tensor along = weighted.mul(normed).mean(-1, /*keepdim=*/true);
  const at::ScalarType dtype = input.scalar_type();
  return {wanted[0] ? write(weighted.sub(normed.mul(along)).mul(read(scale)), dtype) : at::Tensor(),
          wanted[1] ? write(read(gradient).mul(normed).sum_to_size(shape), dtype) : at::Tensor()};
}

bool cudnn_accepts(const at::Tensor& tensor) { return tensor.is_floating_point(); }

// The values are the CPU's. The warning is cuDNN's, for weights that it has not packed.
void recurrent_layer(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_WARN(
      "RNN module weights are not part of single contiguous chunk of memory. This means they need "
      "to be compacted at every call");
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  const c10::Device device = arguments.front().toTensor().device();
  for (c10::IValue& argument : arguments) {
    if (argument.isTensor()) argument = argument.toTensor().cpu();
    if (!argument.isTensorList()) continue;
    argument = c10::fmap(argument.toTensorVector(), [](const at::Tensor& t) { return t.cpu(); });
  }
  op.callBoxed(stack);
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    result = result.toTensor().to(device);
  }
}

// These are made of other operators, so they also take autograd's place.
void register_composites(torch::Library& library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
  library.impl("cudnn_is_acceptable", TORCH_FN(cudnn_accepts));
  for (const char* name : {"lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&recurrent_layer>());
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { register_composites(library); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  register_composites(library);
  library.impl("_fused_rms_norm", TORCH_FN(rms_norm));
  library.impl("_fused_rms_norm_backward", TORCH_FN(rms_norm_backward));
}

}  // namespace lockstep::stand_in
