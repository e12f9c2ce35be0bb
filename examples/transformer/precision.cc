#include "lockstep/examples/transformer/precision.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/scalar_tensor.h>

#include <bit>

namespace transformer {
namespace {

bool all_gpus_support_bf16(const lockstep::World& world) {
  // This asks for compute capability 8, and needs none of CUDA's headers.
  const bool here = at::detail::getCUDAHooks().supportsBFloat16ConvolutionWithCuDNNv8();
  const at::Tensor everywhere = at::scalar_tensor(here, at::kInt);
  world.all_reduce(everywhere, lockstep::ReduceOp::kMin);
  return everywhere.item<bool>();
}

}  // namespace

c10::ScalarType choose_dtype(Precision precision, const lockstep::World& world) {
  if (precision == Precision::kAuto) {
    return world.device().is_cuda() && all_gpus_support_bf16(world) ? at::kBFloat16 : at::kFloat;
  }
  if (precision == Precision::kFp32) return at::kFloat;
  return precision == Precision::kFp16 ? at::kHalf : at::kBFloat16;
}

std::string_view name_of(c10::ScalarType dtype) {
  if (dtype == at::kFloat) return "fp32";
  return dtype == at::kBFloat16 ? "bf16" : "fp16";
}

lockstep::GradScaler make_scaler(c10::ScalarType dtype, std::int64_t batch_tokens,
                                 const lockstep::World& world) {
  // The default scale suits a mean. On a sum, it would take many skipped steps to come down.
  const auto tokens = static_cast<double>(std::bit_ceil(static_cast<std::uint64_t>(batch_tokens)));
  lockstep::GradScalerOptions options;
  options.enabled(dtype == at::kHalf).init_scale(options.init_scale() / tokens);
  return lockstep::GradScaler(world, options);
}

}  // namespace transformer
