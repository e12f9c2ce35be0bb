// The kernels behind the fused operators, which have checked the arguments. As in kernels.h, but
// tensors have any shape. They are contiguous, and of one floating-point dtype, except that *wide*
// ones are float, or double if the rest are.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "lockstep/kernels/layer_arithmetic.h"

namespace lockstep::internal::kernels {

inline at::ScalarType wide_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble ? at::kDouble : at::kFloat;
}

struct CrossEntropySettings {
  int64_t ignored_target;
  double soft_cap;  // 0 for none.
  bool leaves_gradient;
};

// Puts each row's cross-entropy into `losses`, which is wide, and overwrites the logits: on request
// with their gradient, times the row's wide weight if `weights` is defined. Rows may lie apart, at
// multiples of 16 bytes. On the CPU, targets must be columns or ignored; on CUDA, any other gives
// NaN.
void cross_entropy(const at::Tensor& losses, const at::Tensor& logits, const at::Tensor& targets,
                   const at::Tensor& weights, const CrossEntropySettings& settings);

// `in` is [batch, length, heads, size]. `cos` and `sin` are wide, and [length, size / 2] or
// [batch, length, size / 2].
void rope(const at::Tensor& out, const at::Tensor& in, const at::Tensor& cos, const at::Tensor& sin,
          bool is_inverse);

void gated(const at::Tensor& out, Activation activation, const at::Tensor& gate,
           const at::Tensor& up);
void gated_backward(const at::Tensor& to_gate, const at::Tensor& to_up, Activation activation,
                    const at::Tensor& gradient, const at::Tensor& gate, const at::Tensor& up);

// `picks` is [rows, terms] of int64, and names rows of the matrix `in`. Returns the sum of each
// row's, times the wide `factors` if those are defined.
at::Tensor pick_rows(const at::Tensor& in, const at::Tensor& picks, const at::Tensor& factors = {});
// In double and in the shape of `picks`: each one's row of `left` times the row of `right` that it
// names.
at::Tensor dot_rows(const at::Tensor& left, const at::Tensor& right, const at::Tensor& picks);

// Over the last dimension, and on the CPU alone, as libtorch's is fused on CUDA. Backward returns
// the weight's gradient, if that is wanted.
void rms_norm(const at::Tensor& out, const at::Tensor& in, const at::Tensor& weight, double eps);
at::Tensor rms_norm_backward(const at::Tensor& to_input, const at::Tensor& gradient,
                             const at::Tensor& in, const at::Tensor& weight, double eps,
                             bool wants_weight);

}  // namespace lockstep::internal::kernels
