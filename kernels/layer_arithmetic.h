// What the layers' kernels do to one element. T is float or double. As in arithmetic.h, it selects
// where it might branch, so that loops over it vectorise.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "lockstep/kernels/arithmetic.h"

namespace lockstep::internal::kernels {

template <typename T>
LOCKSTEP_HOST_DEVICE T exponential(T x) {
  return std::exp(x);
}
template <typename T>
LOCKSTEP_HOST_DEVICE T hyperbolic_tangent(T x) {
  return std::tanh(x);
}
template <typename T>
LOCKSTEP_HOST_DEVICE T error_function(T x) {
  return std::erf(x);
}

// A call into the C library would keep a CPU's loop from vectorising.
#ifndef __CUDACC__
// e^x is power * (1 + rest), for x from -87 to 88.
struct SplitExponential {
  LOCKSTEP_HOST_DEVICE explicit SplitExponential(float x) {
    // Adding this rounds to an integer, and leaves that in the lowest bits.
    constexpr float kRounder = 0x1.8p23F;
    constexpr float kLog2OfE = std::numbers::log2e_v<float>;
    const float shifted = (x * kLog2OfE) + kRounder;
    const float n = shifted - kRounder;
    // ln 2 in two parts, of which the first times n is exact.
    const float r = (x - (n * 0.693359375F)) + (n * 2.12194440e-4F);
    float series = (r * (1.0F / 5040)) + (1.0F / 720);
    for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F}) series = (series * r) + term;
    power = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) << 23) + 0x3f800000U);
    rest = r + (r * r * series);
  }

  float power;
  float rest;
};

LOCKSTEP_HOST_DEVICE inline float exponential(float x) {
  const SplitExponential split(x);
  const float value = split.power + (split.power * split.rest);
  return x < -87 ? 0 : (x > 88 ? std::numeric_limits<float>::infinity() : value);
}

LOCKSTEP_HOST_DEVICE inline float hyperbolic_tangent(float x) {
  const SplitExponential split(2 * x);
  const float less_one = (split.power - 1) + (split.power * split.rest);
  const float value = less_one / (less_one + 2);
  return x < -10 ? -1 : (x > 10 ? 1 : value);
}

// Abramowitz and Stegun, 7.1.26: off by at most 1.5e-7.
LOCKSTEP_HOST_DEVICE inline float error_function(float x) {
  const float t = 1 / (1 + (0.3275911F * std::abs(x)));
  float series = 1.061405429F;
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = (series * t) + term;
  }
  return std::copysign(1 - (series * t * exponential(-x * x)), x);
}
#endif

template <typename T>
struct ValueAndSlope {
  T value;
  T slope;
};

enum class Activation : uint8_t { kSilu, kGelu, kTanhGelu };

template <Activation kActivation, typename T>
LOCKSTEP_HOST_DEVICE ValueAndSlope<T> activate(T x) {
  if constexpr (kActivation == Activation::kGelu) {
    const T below = T(0.5) * (1 + error_function(x * T(std::numbers::sqrt2 / 2)));
    const T density =
        exponential(T(-0.5) * x * x) * T(std::numbers::inv_sqrtpi / std::numbers::sqrt2);
    return {x * below, below + (x * density)};
  } else {
    // Both are x times the logistic function of some u.
    T u = x;
    T u_slope = 1;
    if constexpr (kActivation == Activation::kTanhGelu) {
      constexpr T kScale = T(2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi);
      u = kScale * x * (1 + (T(0.044715) * x * x));
      u_slope = kScale * (1 + (T(3 * 0.044715) * x * x));
    }
    const T logistic = 1 / (1 + exponential(-u));
    return {x * logistic, logistic + (x * logistic * (1 - logistic) * u_slope)};
  }
}

template <Activation kActivation, typename T>
LOCKSTEP_HOST_DEVICE T gated(T gate, T up) {
  using Math = MathType<T, T>;
  return convert<T>(activate<kActivation>(convert<Math>(gate)).value * convert<Math>(up));
}

template <Activation kActivation, typename T>
LOCKSTEP_HOST_DEVICE void gated_backward(T gradient, T gate, T up, T& to_gate, T& to_up) {
  using Math = MathType<T, T>;
  const ValueAndSlope<Math> active = activate<kActivation>(convert<Math>(gate));
  to_gate = convert<T>(convert<Math>(gradient) * convert<Math>(up) * active.slope);
  to_up = convert<T>(convert<Math>(gradient) * active.value);
}

// Turns the point (x, y).
template <typename T, typename Math>
LOCKSTEP_HOST_DEVICE void rotate(T& x, T& y, Math cos, Math sin) {
  const Math old_x = convert<Math>(x);
  const Math old_y = convert<Math>(y);
  x = convert<T>((old_x * cos) - (old_y * sin));
  y = convert<T>((old_y * cos) + (old_x * sin));
}

// A logit as the softmax sees it.
template <bool kIsCapped, typename T, typename Math>
LOCKSTEP_HOST_DEVICE ValueAndSlope<Math> capped(T logit, Math cap) {
  if constexpr (kIsCapped) {
    const Math bent = hyperbolic_tangent(convert<Math>(logit) / cap);
    return {cap * bent, 1 - (bent * bent)};
  } else {
    return {convert<Math>(logit), 1};
  }
}

// The gradient of one row's cross-entropy, times its weight.
template <bool kIsCapped, typename Math>
struct LogitGradient {
  Math cap;
  Math highest;
  Math reciprocal_sum;  // Of e^(logit - highest).
  Math weight;

  template <typename T>
  LOCKSTEP_HOST_DEVICE T operator()(T logit, bool is_target) const {
    const ValueAndSlope<Math> seen = capped<kIsCapped>(logit, cap);
    const Math probability = exponential(seen.value - highest) * reciprocal_sum;
    return convert<T>((probability - (is_target ? 1 : 0)) * seen.slope * weight);
  }
};

}  // namespace lockstep::internal::kernels
