#include "lockstep/kernels/fp8_loops.h"

#include <algorithm>
#include <array>

#include "lockstep/kernels/instruction_sets.h"

namespace lockstep::internal::kernels {
namespace {

constexpr int64_t kSide = kFp8TileSide;

LOCKSTEP_BEGIN_LOOPS

template <typename T>
float largest_of(const T* values, int64_t count) {
  uint32_t most = 0;
  for (int64_t i = 0; i < count; ++i) most = std::max(most, magnitude_bits(values[i]));
  return std::bit_cast<float>(most);
}

template <typename Format, typename T, typename Scale>
void encode_row(uint8_t* __restrict codes, const T* values, int64_t count, const Scale& scale) {
  for (int64_t i = 0; i < count; ++i)
    codes[i] = Format::encode(convert<float>(values[i]) * scale(i));
}

template <typename Format, typename T>
void cast_tile(const Fp8CastCall& call, int64_t top, int64_t left) {
  const int64_t height = std::min(kSide, call.rows - top);
  const int64_t width = std::min(kSide, call.columns - left);
  const auto place = [&](int64_t row) { return ((top + row) * call.columns) + left; };
  for (int64_t row = 0; call.plain.codes != nullptr && row < height; ++row) {
    const float scale = call.scale_of<Format>(call.plain, top + row, left == 0);
    encode_row<Format>(call.plain.codes + place(row), call.in.as<T>() + place(row), width,
                       [=](int64_t /*i*/) { return scale; });
  }
  if (call.transposed.codes == nullptr) return;

  std::array<float, kSide> scales;
  for (int64_t i = 0; i < width; ++i)
    scales[i] = call.scale_of<Format>(call.transposed, left + i, top == 0);
  std::array<std::array<uint8_t, kSide>, kSide> tile{};
  for (int64_t row = 0; row < height; ++row) {
    if (call.plain.codes != nullptr && !call.is_per_row) {
      std::copy_n(call.plain.codes + place(row), width, tile[row].begin());
    } else {
      encode_row<Format>(tile[row].data(), call.in.as<T>() + place(row), width,
                         [&](int64_t i) { return scales[i]; });
    }
  }
  const int64_t padded_height = std::min(kSide, call.padded_rows - top);
  for (int64_t i = 0; i < width; ++i) {
    uint8_t* out = call.transposed.codes + ((left + i) * call.padded_rows) + top;
    for (int64_t row = 0; row < padded_height; ++row) out[row] = tile[row][i];
  }
}

template <typename T>
void restore(T* __restrict out, const uint8_t* codes, int64_t count, float scale) {
  for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(E4m3::decode(codes[i]) / scale);
}

LOCKSTEP_END_LOOPS

}  // namespace

void run_task(InstructionSet set, const LargestCall& call, int64_t task) {
  const int64_t begin = task * LargestCall::kRun;
  call.in.visit([&](const auto* values) {
    call.largest[task] = run(set, [&] {
      return largest_of(values + begin, std::min(LargestCall::kRun, call.count - begin));
    });
  });
}

void run_task(InstructionSet set, const Fp8CastCall& call, int64_t task) {
  call.specialise([&](auto type, auto format) {
    for (int64_t left = 0; left < call.columns; left += kSide)
      run(set, [&] { cast_tile<decltype(format), decltype(type)>(call, task * kSide, left); });
  });
}

void run_task(InstructionSet set, const Fp8RestoreCall& call, int64_t task) {
  const int64_t begin = task * LargestCall::kRun;
  call.out.visit([&](auto* out) {
    run(set, [&] {
      restore(out + begin, call.codes + begin, std::min(LargestCall::kRun, call.count - begin),
              E4m3::scale_for(*call.largest, false));
    });
  });
}

}  // namespace lockstep::internal::kernels
