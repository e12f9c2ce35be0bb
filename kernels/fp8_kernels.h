// FP8's kernels. As in kernels.h, and tensors begin at multiples of 16 bytes.
#pragma once

#include <ATen/core/Tensor.h>
#include <cstdint>

namespace lockstep::internal::kernels {

// What a GPU's FP8 product needs its sizes to be multiples of.
inline constexpr std::int64_t kFp8Multiple = 16;

// As a float scalar. It is NaN if any value is.
at::Tensor largest_magnitude(const at::Tensor& values);

// A row-major matrix in FP8, and what to multiply it by: a float scalar, or [rows, 1].
struct Fp8Matrix {
  at::Tensor values;
  at::Tensor inverse_scales;
};

struct Fp8Casts {
  Fp8Matrix plain;
  Fp8Matrix transposed;  // Its rows end in zeros, up to a multiple of kFp8Multiple.
};

struct Fp8Format {
  bool is_e5m2 = false;     // Or else e4m3.
  bool is_per_row = false;  // Then scales are powers of two.
};

// The matrix has a multiple of kFp8Multiple columns. A result that is not wanted stays undefined.
Fp8Casts cast_to_fp8(const at::Tensor& matrix, Fp8Format format, bool wants_plain,
                     bool wants_transposed);

// Between some values of a tensor and their e4m3 codes, as bytes, given its `largest` magnitude.
// Their number is a multiple of 64.
void encode_e4m3(const at::Tensor& codes, const at::Tensor& values, const at::Tensor& largest);
void decode_e4m3(const at::Tensor& values, const at::Tensor& codes, const at::Tensor& largest);

}  // namespace lockstep::internal::kernels
