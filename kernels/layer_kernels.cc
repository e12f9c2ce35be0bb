#include "lockstep/kernels/layer_kernels.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "lockstep/kernels/layer_loops.h"
#include "lockstep/kernels/tensor_arrays.h"
#include "lockstep/kernels/thread_pool.h"

namespace lockstep::internal::kernels {
namespace {

constexpr int64_t kTaskElements = int64_t{1} << 15;

template <typename Call>
void run_on_cpu(const Call& call, int64_t count, int64_t per_task) {
  const InstructionSet set = best_instruction_set();
  run_on_thread_pool((count + per_task - 1) / per_task, [&](int64_t task) {
    run_loop(set, call, task * per_task, std::min(count, (task + 1) * per_task));
  });
}

// The call has `count` rows, tokens or elements, which together make up `tensor`.
template <typename Job, typename Call>
void run_on_device_of(const at::Tensor& tensor, const Call& call, int64_t count) {
  if (tensor.numel() == 0) return;
  if (tensor.is_cpu()) {
    run_on_cpu(call, count, std::max<int64_t>(1, kTaskElements * count / tensor.numel()));
  } else {
    grid::launch(tensor.device(), Job(call));
  }
}

void run_rms_norm(const RmsNormCall& call, const at::Tensor& in) {
  if (in.numel() > 0) run_on_cpu(call, in.numel() / call.columns, RmsNormCall::kRowsPerSum);
}

}  // namespace

void cross_entropy(const at::Tensor& losses, const at::Tensor& logits, const at::Tensor& targets,
                   const at::Tensor& weights, const CrossEntropySettings& settings) {
  const CrossEntropyCall call{.logits = writing(logits),
                              .rows = logits.size(0),
                              .columns = logits.size(1),
                              .row_stride = logits.stride(0),
                              .targets = reading(targets).as<int64_t>(),
                              .ignored_target = settings.ignored_target,
                              .soft_cap = settings.soft_cap,
                              .losses = writing(losses),
                              .leaves_gradient = settings.leaves_gradient,
                              .weights = reading(weights)};
  run_on_device_of<grid::CrossEntropy>(logits, call, call.rows);
}

void rope(const at::Tensor& out, const at::Tensor& in, const at::Tensor& cos, const at::Tensor& sin,
          bool is_inverse) {
  const RopeCall call{.out = writing(out),
                      .in = reading(in),
                      .tokens = in.size(0) * in.size(1),
                      .heads = in.size(2),
                      .pairs = in.size(3) / 2,
                      .cos = reading(cos),
                      .sin = reading(sin),
                      .positions = (cos.dim() == 3 ? cos.size(0) : 1) * in.size(1),
                      .is_inverse = is_inverse};
  run_on_device_of<grid::Rope>(in, call, call.tokens);
}

void gated(const at::Tensor& out, Activation activation, const at::Tensor& gate,
           const at::Tensor& up) {
  gated_backward(out, {}, activation, {}, gate, up);
}

void gated_backward(const at::Tensor& to_gate, const at::Tensor& to_up, Activation activation,
                    const at::Tensor& gradient, const at::Tensor& gate, const at::Tensor& up) {
  const GatedCall call{.activation = activation,
                       .count = gate.numel(),
                       .gate = reading(gate),
                       .up = reading(up),
                       .gradient = reading(gradient),
                       .out = writing(to_gate),
                       .second_out = writing(to_up)};
  run_on_device_of<grid::Gated>(gate, call, call.count);
}

at::Tensor pick_rows(const at::Tensor& in, const at::Tensor& picks, const at::Tensor& factors) {
  at::Tensor out = in.new_empty({picks.size(0), in.size(1)});
  const PickRowsCall call{.out = writing(out),
                          .in = reading(in),
                          .rows = out.size(0),
                          .columns = out.size(1),
                          .terms = picks.size(1),
                          .picks = reading(picks).as<int64_t>(),
                          .factors = reading(factors)};
  run_on_device_of<grid::PickRows>(out, call, call.rows);
  return out;
}

at::Tensor dot_rows(const at::Tensor& left, const at::Tensor& right, const at::Tensor& picks) {
  at::Tensor sums = picks.new_zeros(picks.sizes(), at::kDouble);
  const DotRowsCall call{.sums = writing(sums).as<double>(),
                         .left = reading(left),
                         .right = reading(right),
                         .count = picks.numel(),
                         .columns = left.size(1),
                         .terms = picks.size(1),
                         .picks = reading(picks).as<int64_t>()};
  run_on_device_of<grid::DotRows>(right, call, call.count);
  return sums;
}

void rms_norm(const at::Tensor& out, const at::Tensor& in, const at::Tensor& weight, double eps) {
  run_rms_norm({weight.numel(), eps, reading(in), reading(weight), {}, writing(out), {}}, in);
}

at::Tensor rms_norm_backward(const at::Tensor& to_input, const at::Tensor& gradient,
                             const at::Tensor& in, const at::Tensor& weight, double eps,
                             bool wants_weight) {
  const int64_t columns = weight.numel();
  const int64_t rows = in.numel() / std::max<int64_t>(columns, 1);
  at::Tensor sums;
  if (wants_weight) {
    sums =
        at::zeros({(rows / RmsNormCall::kRowsPerSum) + 1, columns}, wide_dtype(in.scalar_type()));
  }
  run_rms_norm({columns, eps, reading(in), reading(weight), reading(gradient), writing(to_input),
                writing(sums)},
               in);
  return wants_weight ? sums.sum(0).to(in.scalar_type()) : sums;
}

}  // namespace lockstep::internal::kernels
