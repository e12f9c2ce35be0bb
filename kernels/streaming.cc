#include "lockstep/kernels/streaming.h"

#include <emmintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

// Memory is the limit here, so SSE2, which every x86-64 has, is as quick as AVX-512.
// NOLINTBEGIN(portability-simd-intrinsics)
namespace lockstep::internal::kernels {
namespace {

constexpr std::size_t kLineBytes = 64;
// The hardware's prefetcher stops at the end of each page.
constexpr std::uintptr_t kPrefetchBytes = 2048;

void prefetch_after(const void* data) {
  // As an integer, since it may lie beyond the array.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  _mm_prefetch(
      reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(data) + kPrefetchBytes),
      _MM_HINT_T1);
}

// Calls `line` with the index of each whole cache line of `into`, and `rest` with the index and
// length of what lies before and after them.
template <typename T, typename Line, typename Rest>
void by_lines(T* into, std::size_t count, Line line, Rest rest) {
  constexpr std::size_t kPerLine = kLineBytes / sizeof(T);
  const std::size_t past = reinterpret_cast<std::uintptr_t>(into) % kLineBytes / sizeof(T);
  std::size_t i = std::min(count, (kPerLine - past) % kPerLine);
  rest(0, i);
  for (; i + kPerLine <= count; i += kPerLine) line(i);
  rest(i, count - i);
  _mm_sfence();  // Nothing else orders these stores before another thread's reads.
}

template <bool kTwice>
void copy(std::byte* into, std::byte* cached, const std::byte* from, std::size_t bytes) {
  by_lines(
      into, bytes,
      [=](std::size_t i) {
        prefetch_after(from + i);
        const auto* in = reinterpret_cast<const __m128i*>(from + i);
#pragma GCC unroll 4
        for (int k = 0; k < 4; ++k) {
          _mm_stream_si128(reinterpret_cast<__m128i*>(into + i) + k, _mm_loadu_si128(in + k));
        }
        if constexpr (kTwice) std::memcpy(cached + i, from + i, kLineBytes);
      },
      [=](std::size_t i, std::size_t length) {
        std::copy_n(from + i, length, into + i);
        if constexpr (kTwice) std::copy_n(from + i, length, cached + i);
      });
}

}  // namespace

void stream_copy(std::byte* into, const std::byte* from, std::size_t bytes) {
  copy<false>(into, nullptr, from, bytes);
}

void stream_copy_twice(std::byte* into, std::byte* cached, const std::byte* from,
                       std::size_t bytes) {
  copy<true>(into, cached, from, bytes);
}

void stream_add(float* into, const float* a, const float* b, std::size_t count) {
  by_lines(
      into, count,
      [=](std::size_t i) {
        prefetch_after(a + i);
        prefetch_after(b + i);
#pragma GCC unroll 4
        for (std::size_t k = 0; k < 16; k += 4) {
          _mm_stream_ps(into + i + k, _mm_add_ps(_mm_loadu_ps(a + i + k), _mm_loadu_ps(b + i + k)));
        }
      },
      [=](std::size_t i, std::size_t length) {
        for (std::size_t k = i; k < i + length; ++k) into[k] = a[k] + b[k];
      });
}

}  // namespace lockstep::internal::kernels
// NOLINTEND(portability-simd-intrinsics)
