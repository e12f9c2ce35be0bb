#include "lockstep/fsdp/gradient.h"

#include <ATen/ops/zeros.h>

#include <vector>

#include "lockstep/kernels/kernels.h"

namespace lockstep::internal {

at::Tensor gradient_norm(ModelContext& context, std::span<const Gradient> gradients) {
  const c10::Device device = context.runtime.device();
  const at::Tensor squares = at::zeros({1}, at::dtype(at::kDouble).device(device));
  // One pass for each run of gradients that share a factor, which is usually all of them.
  for (auto next = gradients.begin(); next != gradients.end();) {
    const at::Tensor factor = next->factor;
    std::vector<kernels::ScaledTensor> run;
    Uses uses;
    for (; next != gradients.end() && next->factor.is_same(factor); ++next) {
      run.push_back({next->sum, next->scale});
      uses.reads.push_back(next->sum);
    }
    context.streams.run(Stream::kCompute, "norm", uses, [&] {
      const at::Tensor part = kernels::squared_norm(run, device);
      squares.add_(factor.defined() ? part.mul(factor.square()) : part);
    });
  }
  context.runtime.communicate("norm", squares,
                              [&group = context.shard_group, squares](Stream stream) {
                                group.all_reduce(stream, squares, ReduceOp::kSum);
                              });
  return squares[0].sqrt();
}

}  // namespace lockstep::internal
