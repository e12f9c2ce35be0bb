// FP8's kernels, as jobs. See jobs.h. Their arrays begin at multiples of 16 bytes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "lockstep/kernels/cuda/tiling.h"
#include "lockstep/kernels/fp8_calls.h"

namespace lockstep::internal::kernels::grid {

// A block for each run. kernel.cuh takes the greatest of its threads' results.
struct Largest : LargestCall {
  explicit Largest(const LargestCall& call) : LargestCall(call) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return (count + kRun - 1) / kRun; }

  LOCKSTEP_HOST_DEVICE uint32_t run(int64_t block, int thread) const {
    const int64_t end = std::min(count, (block + 1) * kRun);
    const int64_t tail = end - (end % kPackElements);
    uint32_t most = 0;
    in.visit([&](const auto* values) {
      for (int64_t at = (block * kRun) + (thread * kPackElements); at < tail;
           at += kBlockThreads * kPackElements) {
        auto pack = load(values + at, Width<kPackElements>());
        for (int i = 0; i < kPackElements; ++i) most = std::max(most, magnitude_bits(pack[i]));
      }
      if (tail + thread < end) most = std::max(most, magnitude_bits(values[tail + thread]));
    });
    return most;
  }
};

// A thread transposes a square of 8 by 8 in its registers. A warp has 4 by 8 of them, so that both
// results are written in whole sectors, and a block 16 by 16.
struct Fp8Cast : Fp8CastCall {
  static constexpr int kSquare = kPackElements;
  static constexpr int kSide = 16 * kSquare;
  using Codes = Pack<uint8_t, kSquare>;

  explicit Fp8Cast(const Fp8CastCall& call) : Fp8CastCall(call) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks_across() const { return (columns + kSide - 1) / kSide; }
  LOCKSTEP_HOST_DEVICE int64_t blocks() const {
    return (padded_rows + kSide - 1) / kSide * blocks_across();
  }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    const int64_t top = (block / blocks_across() * kSide) + (thread / 8 % 16 * kSquare);
    const int64_t left =
        (block % blocks_across() * kSide) + (((thread / 128 * 8) + (thread % 8)) * kSquare);
    if (top >= padded_rows || left >= columns) return;
    specialise(
        [&](auto type, auto format) { cast_square<decltype(format), decltype(type)>(top, left); });
  }

  template <typename Format, typename T>
  LOCKSTEP_HOST_DEVICE void cast_square(int64_t top, int64_t left) const {
    const Result& any = plain.codes != nullptr ? plain : transposed;
    const float common = is_per_row ? 0 : Format::scale_for(*any.largest, false);
    const auto scale = [&](const Result& result, int64_t row, bool is_first) {
      return is_per_row || (is_first && row == 0) ? scale_of<Format>(result, row, is_first)
                                                  : common;
    };
    std::array<float, kSquare> column_scales{};
    for (int i = 0; transposed.codes != nullptr && i < kSquare; ++i)
      column_scales[i] = scale(transposed, left + i, top == 0);
    std::array<Codes, kSquare> turned{};
    for (int row = 0; row < kSquare; ++row) {
      if (top + row >= rows) continue;
      const int64_t at = ((top + row) * columns) + left;
      auto values = load(in.as<T>() + at, Width<kSquare>());
      for (int i = 0; i < kSquare; ++i)
        turned[i][row] = Format::encode(convert<float>(values[i]) * column_scales[i]);
      if (plain.codes == nullptr) continue;
      const float row_scale = scale(plain, top + row, left == 0);
      Codes codes;
      for (int i = 0; i < kSquare; ++i)
        codes[i] = Format::encode(convert<float>(values[i]) * row_scale);
      *reinterpret_cast<Codes*>(plain.codes + at) = codes;
    }
    for (int i = 0; transposed.codes != nullptr && i < kSquare; ++i)
      *reinterpret_cast<Codes*>(transposed.codes + ((left + i) * padded_rows) + top) = turned[i];
  }
};

// A thread for each pack.
struct Fp8Restore : Fp8RestoreCall {
  explicit Fp8Restore(const Fp8RestoreCall& call) : Fp8RestoreCall(call) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const {
    return ((count / kPackElements) + kBlockThreads - 1) / kBlockThreads;
  }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    const int64_t at = ((block * kBlockThreads) + thread) * kPackElements;
    if (at >= count) return;
    const float scale = E4m3::scale_for(*largest, false);
    auto pack = load(codes + at, Width<kPackElements>());
    with_type(out.dtype, [&](auto type) {
      using T = decltype(type);
      Pack<T, kPackElements> values;
      for (int i = 0; i < kPackElements; ++i) values[i] = convert<T>(E4m3::decode(pack[i]) / scale);
      store(out.as<T>() + at, values);
    });
  }
};

}  // namespace lockstep::internal::kernels::grid
