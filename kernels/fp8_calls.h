// The 8-bit floats, and the arguments of their kernels as both devices take them.
#pragma once

#include <bit>
#include <cstdint>

#include "lockstep/kernels/array.h"

namespace lockstep::internal::kernels {

// Rounds to nearest, ties to even. What is too large becomes the largest, and a NaN stays.
template <int kMantissaBits, int kBias, int kLargestValue>
struct Float8 {
  static constexpr float kLargest = kLargestValue;

  LOCKSTEP_HOST_DEVICE static uint8_t encode(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t given = bits & 0x7fffffffU;
    const uint32_t magnitude =
        given < std::bit_cast<uint32_t>(+kLargest) ? given : std::bit_cast<uint32_t>(+kLargest);
    const uint32_t normal =
        (magnitude - kBiasGap + ((1U << (kShift - 1)) - 1) + ((magnitude >> kShift) & 1U)) >>
        kShift;
    // Floats next to this one are as far apart as the subnormals, so the addition does the
    // rounding.
    constexpr uint32_t kRounder = kBiasGap + ((1U + kShift) << 23);
    const uint32_t subnormal =
        std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + std::bit_cast<float>(+kRounder)) -
        kRounder;
    const uint32_t result = magnitude < kBiasGap + (1U << 23) ? subnormal : normal;
    return static_cast<uint8_t>((given > 0x7f800000U ? kNan : result) | ((bits >> 24) & 0x80U));
  }

  // Of what encode() gave.
  LOCKSTEP_HOST_DEVICE static float decode(uint8_t code) {
    const uint32_t magnitude = code & 0x7fU;
    const float least = std::bit_cast<float>(kBiasGap - ((kMantissaBits - 1U) << 23));
    uint32_t result = (magnitude << kShift) + kBiasGap;
    result =
        magnitude < (1U << kMantissaBits)
            ? std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * least)
            : result;
    return std::bit_cast<float>((magnitude == kNan ? 0x7fc00000U : result) |
                                ((code & 0x80U) << 24));
  }

  // What brings a tensor with this largest magnitude to the format's, as torchao has it.
  LOCKSTEP_HOST_DEVICE static float scale_for(float largest, bool is_power_of_two) {
    const auto scale = static_cast<float>(kLargest / (largest < 1e-12 ? 1e-12 : double{largest}));
    return is_power_of_two ? std::bit_cast<float>(std::bit_cast<uint32_t>(scale) & 0xff800000U)
                           : scale;
  }

 private:
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr uint32_t kBiasGap = (127U - kBias) << 23;  // In a float's exponent field.
  static constexpr uint32_t kNan = 0x7f;
};
using E4m3 = Float8<3, 7, 448>;
using E5m2 = Float8<2, 15, 57344>;

// As bits, magnitudes compare as they do as numbers, and a NaN is above all.
template <typename T>
LOCKSTEP_HOST_DEVICE uint32_t magnitude_bits(T value) {
  return std::bit_cast<uint32_t>(convert<float>(value)) & 0x7fffffffU;
}

// Finds the largest magnitude in each run of `kRun` elements.
struct LargestCall {
  static constexpr int64_t kRun = 1 << 16;

  ConstArray in;
  int64_t count;
  float* largest;
};

// Scales a matrix and casts it, as it lies and transposed, in one pass.
struct Fp8CastCall {
  // Null `codes` leave it out. `largest` is one float, or one for each of the result's rows.
  struct Result {
    uint8_t* codes;
    const float* largest;
    float* inverse_scales;
  };

  ConstArray in;
  int64_t rows;
  int64_t columns;      // A multiple of 16.
  int64_t padded_rows;  // Likewise. The transpose has that many columns, with zeros at their end.
  bool is_e5m2;
  bool is_per_row;
  Result plain;
  Result transposed;

  // Calls use(a value of the dtype, one of the format).
  template <typename Use>
  LOCKSTEP_HOST_DEVICE void specialise(const Use& use) const {
    with_type(in.dtype, [&](auto type) {
      if (is_e5m2) {
        use(type, E5m2());
      } else {
        use(type, E4m3());
      }
    });
  }

  // Of a row of a result. Whoever has the row's first element also stores its inverse.
  template <typename Format>
  LOCKSTEP_HOST_DEVICE float scale_of(const Result& result, int64_t row, bool is_first) const {
    const float scale = Format::scale_for(result.largest[is_per_row ? row : 0], is_per_row);
    if (is_first && (is_per_row || row == 0)) result.inverse_scales[row] = 1 / scale;
    return scale;
  }
};

// From e4m3 back to values.
struct Fp8RestoreCall {
  Array out;
  const uint8_t* codes;
  int64_t count;  // A multiple of 16.
  const float* largest;
};

}  // namespace lockstep::internal::kernels
