// What each kernel does to one element: the plain reference, and the body of every loop. It needs
// no libtorch, so that device code can share it, and it selects where it might branch, so that
// loops over it vectorise. Compile it without floating-point contraction to get the same bits
// everywhere.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define LOCKSTEP_HOST_DEVICE __host__ __device__
#elif defined(__clang__) && defined(__OPTIMIZE__)
// A call would keep a loop from vectorising.
#define LOCKSTEP_HOST_DEVICE __attribute__((always_inline))
#else
#define LOCKSTEP_HOST_DEVICE
#endif

namespace lockstep::internal::kernels {

// The upper half of a float. Rounds to nearest, ties to even.
class BFloat16 {
 public:
  BFloat16() = default;
  LOCKSTEP_HOST_DEVICE explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
    bits_ = static_cast<uint16_t>((bits & 0x7fffffffU) > 0x7f800000U ? kNan : rounded);
  }

  LOCKSTEP_HOST_DEVICE explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits_} << 16);
  }

 private:
  static constexpr uint32_t kNan = 0x7fc0;

  uint16_t bits_;
};

// IEEE 754 binary16. Rounds to nearest, ties to even.
class Half {
 public:
  Half() = default;
  LOCKSTEP_HOST_DEVICE explicit Half(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffffU;
    const uint32_t normal = (magnitude - kBiasGap + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    // Floats next to 0.5 are as far apart as subnormal halves, so the addition does the rounding.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
                               std::bit_cast<uint32_t>(0.5F);
    uint32_t result = normal < kInfinity ? normal : kInfinity;
    result = magnitude < kBiasGap + (kLeastNormal << 13) ? subnormal : result;
    result = magnitude > 0x7f800000U ? kNan : result;
    bits_ = static_cast<uint16_t>(result | ((bits >> 16) & 0x8000U));
  }

  LOCKSTEP_HOST_DEVICE explicit operator float() const {
    const uint32_t magnitude = bits_ & 0x7fffU;
    const float subnormal = static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F;
    uint32_t result = (magnitude << 13) + (magnitude < kInfinity ? kBiasGap : 2 * kBiasGap);
    result = magnitude < kLeastNormal ? std::bit_cast<uint32_t>(subnormal) : result;
    return std::bit_cast<float>(result | ((bits_ & 0x8000U) << 16));
  }

 private:
  static constexpr uint32_t kBiasGap = (127U - 15U) << 23;  // In a float's exponent field.
  static constexpr uint32_t kLeastNormal = 0x0400;
  static constexpr uint32_t kInfinity = 0x7c00;
  static constexpr uint32_t kNan = 0x7e00;

  uint16_t bits_;
};

// Converts among double, float, BFloat16 and Half. As in libtorch, 16-bit types go through float.
template <typename To, typename From>
LOCKSTEP_HOST_DEVICE To convert(From value) {
  if constexpr (std::is_floating_point_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(value);
  } else {
    return static_cast<To>(static_cast<float>(value));
  }
}

// The type in which values of these two are multiplied and added.
template <typename Out, typename In>
using MathType =
    std::conditional_t<std::is_same_v<Out, double> || std::is_same_v<In, double>, double, float>;

template <typename Out, typename In>
LOCKSTEP_HOST_DEVICE Out scaled(In in, MathType<Out, In> scale) {
  return convert<Out>(convert<MathType<Out, In>>(in) * scale);
}

template <typename Out, typename In>
LOCKSTEP_HOST_DEVICE Out plus_scaled(Out out, In in, MathType<Out, In> scale) {
  using Math = MathType<Out, In>;
  return convert<Out>(convert<Math>(out) + convert<Math>(in) * scale);
}

LOCKSTEP_HOST_DEVICE inline double scaled_square(double value, double scale) {
  return (value * scale) * (value * scale);
}

template <typename T>
LOCKSTEP_HOST_DEVICE bool is_non_finite(T value) {
  return !std::isfinite(convert<MathType<T, T>>(value));
}

// One AdamW update, with all that is the same for every element worked out beforehand.
template <typename T>
class AdamWUpdate {
 public:
  // `settings` has the fields of AdamWSettings. `step` counts from 1.
  template <typename Settings>
  LOCKSTEP_HOST_DEVICE AdamWUpdate(const Settings& settings, int64_t step, double grad_scale)
      : grad_scale_(static_cast<T>(grad_scale)),
        decay_(static_cast<T>(1 - settings.lr * settings.weight_decay)),
        beta1_(static_cast<T>(settings.beta1)),
        one_minus_beta1_(static_cast<T>(1 - settings.beta1)),
        beta2_(static_cast<T>(settings.beta2)),
        one_minus_beta2_(static_cast<T>(1 - settings.beta2)),
        step_size_(static_cast<T>(settings.lr / bias_correction(settings.beta1, step))),
        root_correction_(static_cast<T>(1 / std::sqrt(bias_correction(settings.beta2, step)))),
        eps_(static_cast<T>(settings.eps)) {}

  LOCKSTEP_HOST_DEVICE void apply(T& param, T grad, T& exp_avg, T& exp_avg_sq) const {
    update_moments(grad, exp_avg, exp_avg_sq);
    param = next_param(param, exp_avg, exp_avg_sq);
  }

  LOCKSTEP_HOST_DEVICE void apply_amsgrad(T& param, T grad, T& exp_avg, T& exp_avg_sq,
                                          T& max_exp_avg_sq) const {
    update_moments(grad, exp_avg, exp_avg_sq);
    max_exp_avg_sq = max_exp_avg_sq > exp_avg_sq ? max_exp_avg_sq : exp_avg_sq;
    param = next_param(param, exp_avg, max_exp_avg_sq);
  }

 private:
  LOCKSTEP_HOST_DEVICE static double bias_correction(double beta, int64_t step) {
    return 1 - std::pow(beta, static_cast<double>(step));
  }

  LOCKSTEP_HOST_DEVICE void update_moments(T grad, T& exp_avg, T& exp_avg_sq) const {
    grad *= grad_scale_;
    exp_avg = beta1_ * exp_avg + one_minus_beta1_ * grad;
    exp_avg_sq = beta2_ * exp_avg_sq + one_minus_beta2_ * grad * grad;
  }

  LOCKSTEP_HOST_DEVICE T next_param(T param, T exp_avg, T second_moment) const {
    const T denominator = std::sqrt(second_moment) * root_correction_ + eps_;
    return decay_ * param - step_size_ * exp_avg / denominator;
  }

  T grad_scale_;
  T decay_;
  T beta1_;
  T one_minus_beta1_;
  T beta2_;
  T one_minus_beta2_;
  T step_size_;
  T root_correction_;
  T eps_;
};

}  // namespace lockstep::internal::kernels
