// The layers' kernels, as jobs. See jobs.h.
#pragma once

#include <cstdint>

#include "lockstep/kernels/cuda/tiling.h"
#include "lockstep/kernels/layer_calls.h"

namespace lockstep::internal::kernels::grid {

// A block for each row. Its threads work together, so its code is in kernel.cuh.
struct CrossEntropy : CrossEntropyCall {
  explicit CrossEntropy(const CrossEntropyCall& call) : CrossEntropyCall(call) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return rows; }
};

// A thread for each pair, or for each pack of pairs where they are aligned.
struct Rope : RopeCall {
  explicit Rope(const RopeCall& call)
      : RopeCall(call),
        is_packed(pairs % kPackElements == 0 && is_aligned(out.data) && is_aligned(in.data) &&
                  is_aligned(cos.data) && is_aligned(sin.data)) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const {
    const int64_t threads = tokens * heads * pairs / (is_packed ? kPackElements : 1);
    return (threads + kBlockThreads - 1) / kBlockThreads;
  }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    with_type(in.dtype, [&](auto type) {
      if (is_packed) {
        turn<decltype(type)>((block * kBlockThreads) + thread, Width<kPackElements>());
      } else {
        turn<decltype(type)>((block * kBlockThreads) + thread, Width<1>());
      }
    });
  }

  template <typename T, int N>
  LOCKSTEP_HOST_DEVICE void turn(int64_t index, Width<N> width) const {
    using Math = MathType<T, T>;
    const int64_t head = index * N / pairs;
    if (head >= tokens * heads) return;
    const int64_t pair = (index * N) - (head * pairs);
    const int64_t first = (2 * head * pairs) + pair;
    const int64_t angle = (head / heads % positions * pairs) + pair;
    auto x = load(in.as<T>() + first, width);
    auto y = load(in.as<T>() + first + pairs, width);
    auto cosines = load(cos.as<Math>() + angle, width);
    auto sines = load(sin.as<Math>() + angle, width);
    for (int i = 0; i < N; ++i) rotate(x[i], y[i], cosines[i], is_inverse ? -sines[i] : sines[i]);
    store(out.as<T>() + first, x);
    store(out.as<T>() + first + pairs, y);
  }

  bool is_packed;
};

struct Gated : GatedCall {
  explicit Gated(const GatedCall& call)
      : GatedCall(call),
        tiling(count, {address_of(gate), address_of(up), address_of(gradient), address_of(out),
                       address_of(second_out)}) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return tiling.tiles(); }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    specialise([&](auto type, auto kind) {
      tiling.walk(block, thread, [&](int64_t at, auto width) {
        apply<decltype(type), decltype(kind)::value>(at, width);
      });
    });
  }

  template <typename T, Activation kActivation, int N>
  LOCKSTEP_HOST_DEVICE void apply(int64_t at, Width<N> width) const {
    auto gates = load(gate.as<T>() + at, width);
    auto ups = load(up.as<T>() + at, width);
    if (gradient.data == nullptr) {
      for (int i = 0; i < N; ++i) gates[i] = gated<kActivation>(gates[i], ups[i]);
    } else {
      auto gradients = load(gradient.as<T>() + at, width);
      for (int i = 0; i < N; ++i) {
        gated_backward<kActivation>(gradients[i], gates[i], ups[i], gates[i], ups[i]);
      }
      store(second_out.as<T>() + at, ups);
    }
    store(out.as<T>() + at, gates);
  }

  Tiling tiling;
};

// A thread for each element of the result, or for each pack where they are aligned. None adds to
// another's, so the bits do not depend on timing.
struct PickRows : PickRowsCall {
  explicit PickRows(const PickRowsCall& call)
      : PickRowsCall(call),
        is_packed(columns % kPackElements == 0 && is_aligned(out.data) && is_aligned(in.data)) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const {
    return ((rows * columns / (is_packed ? kPackElements : 1)) + kBlockThreads - 1) / kBlockThreads;
  }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    with_type(in.dtype, [&](auto type) {
      if (is_packed) {
        pick<decltype(type)>((block * kBlockThreads) + thread, Width<kPackElements>());
      } else {
        pick<decltype(type)>((block * kBlockThreads) + thread, Width<1>());
      }
    });
  }

  template <typename T, int N>
  LOCKSTEP_HOST_DEVICE void pick(int64_t index, Width<N> width) const {
    using Math = MathType<T, T>;
    const int64_t row = index * N / columns;
    if (row >= rows) return;
    const int64_t column = (index * N) - (row * columns);
    Pack<Math, N> totals{};
    for (int64_t term = row * terms; term < (row + 1) * terms; ++term) {
      auto values = load(in.as<T>() + (picks[term] * columns) + column, width);
      const Math factor = factors.data == nullptr ? 1 : factors.as<Math>()[term];
      for (int i = 0; i < N; ++i) totals[i] += factor * convert<Math>(values[i]);
    }
    Pack<T, N> rounded;
    for (int i = 0; i < N; ++i) rounded[i] = convert<T>(totals[i]);
    store(out.as<T>() + (index * N), rounded);
  }

  bool is_packed;
};

// A block for each product.
struct DotRows : DotRowsCall {
  explicit DotRows(const DotRowsCall& call) : DotRowsCall(call) {}

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return count; }

  LOCKSTEP_HOST_DEVICE double run(int64_t block, int thread) const {
    double total = 0;
    with_type(left.dtype, [&](auto type) {
      using T = decltype(type);
      using Math = MathType<T, T>;
      const T* a = left.as<T>() + (block / terms * columns);
      const T* b = right.as<T>() + (picks[block] * columns);
      Math sum = 0;
      for (int64_t i = thread; i < columns; i += kBlockThreads)
        sum += convert<Math>(a[i]) * convert<Math>(b[i]);
      total = sum;
    });
    return total;
  }
};

}  // namespace lockstep::internal::kernels::grid
