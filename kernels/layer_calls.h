// The arguments of the layers' kernels, as both devices take them. Within a call, the arrays have
// one dtype, but those marked "wide" are float, or double if the rest are.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lockstep/kernels/array.h"
#include "lockstep/kernels/layer_arithmetic.h"

namespace lockstep::internal::kernels {

struct CrossEntropyCall {
  Array logits;  // Rows begin at multiples of 16 bytes.
  int64_t rows;
  int64_t columns;
  int64_t row_stride;
  const int64_t* targets;
  int64_t ignored_target;
  double soft_cap;  // 0 for none.
  Array losses;     // Wide.
  bool leaves_gradient;
  ConstArray weights;  // Wide, by row. Null for 1.

  // Calls use(a value of the dtype, whether logits are capped as a bool_constant).
  template <typename Use>
  LOCKSTEP_HOST_DEVICE void specialise(const Use& use) const {
    with_type(logits.dtype, [&](auto type) {
      if (soft_cap > 0) {
        use(type, std::true_type());
      } else {
        use(type, std::false_type());
      }
    });
  }
};

struct RopeCall {
  Array out;
  ConstArray in;  // [tokens, heads, 2 * pairs]
  int64_t tokens;
  int64_t heads;
  int64_t pairs;
  ConstArray cos;  // Wide, [positions, pairs]. Tokens go through the positions again and again.
  ConstArray sin;
  int64_t positions;
  bool is_inverse;
};

// Forward, `out` is activation(gate) * up. Backward, it and `second_out` are their gradients.
struct GatedCall {
  Activation activation;
  int64_t count;
  ConstArray gate;
  ConstArray up;
  ConstArray gradient;  // Null in forward.
  Array out;
  Array second_out;

  // Calls use(a value of the dtype, the activation as an integral_constant).
  template <typename Use>
  LOCKSTEP_HOST_DEVICE void specialise(const Use& use) const {
    using enum Activation;
    with_type(gate.dtype, [&](auto type) {
      if (activation == kSilu) use(type, std::integral_constant<Activation, kSilu>());
      if (activation == kGelu) use(type, std::integral_constant<Activation, kGelu>());
      if (activation == kTanhGelu) use(type, std::integral_constant<Activation, kTanhGelu>());
    });
  }
};

// Row i of `out` is the sum of the rows of `in` that row i of `picks` names, each times its factor.
struct PickRowsCall {
  Array out;
  ConstArray in;
  int64_t rows;  // Of `out`.
  int64_t columns;
  int64_t terms;
  const int64_t* picks;  // [rows, terms]
  ConstArray factors;    // Wide, in that shape. Null for 1.
};

// For each of `picks`, the dot product of its row of `left` and the row of `right` that it names.
struct DotRowsCall {
  double* sums;
  ConstArray left;
  ConstArray right;
  int64_t count;  // Of `picks`, which has `terms` in a row.
  int64_t columns;
  int64_t terms;
  const int64_t* picks;
};

// The CPU's alone. Forward, `out` is the result. Backward, it is the input's gradient.
struct RmsNormCall {
  static constexpr int64_t kRowsPerSum = 64;

  int64_t columns;
  double eps;
  ConstArray in;
  ConstArray weight;
  ConstArray gradient;  // Null in forward.
  Array out;
  Array weight_sums;  // Wide and zeroed, or null: the weight's gradient from each kRowsPerSum rows.
};

}  // namespace lockstep::internal::kernels
