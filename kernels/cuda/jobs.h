// What one thread does in each CUDA kernel. A job is one launch: run(block, thread) is called for
// each of blocks() times kBlockThreads threads, in any order. If it returns a number, sums[block]
// gets the block's total. Nothing here needs CUDA, so the host's code can fill jobs in.
#pragma once

#include <cstdint>
#include <variant>

#include "lockstep/kernels/arithmetic.h"
#include "lockstep/kernels/array.h"
#include "lockstep/kernels/cuda/fp8_jobs.h"
#include "lockstep/kernels/cuda/layer_jobs.h"
#include "lockstep/kernels/cuda/tiling.h"

namespace lockstep::internal::kernels::grid {

template <typename Out, typename In, int N>
LOCKSTEP_HOST_DEVICE void store_converted(Out* to, Pack<In, N> pack) {
  Pack<Out, N> converted;
  for (int i = 0; i < N; ++i) converted[i] = convert<Out>(pack[i]);
  store(to, converted);
}

template <typename T>
struct AdamWArguments {
  struct Slice {
    T* param;
    const T* grad;
    T* exp_avg;
    T* exp_avg_sq;
    T* max_exp_avg_sq;  // Null without AMSGrad.
    Array low_precision;
    int64_t* step;
    double grad_scale;
    Tiling tiling;
  };

  Batch<Slice> batch;
  const double* factor;     // Null for 1.
  AdamWUpdate<T>* updates;  // One per slice, which CountSteps writes and AdamW reads.

  LOCKSTEP_HOST_DEVICE bool skipped() const { return factor != nullptr && is_non_finite(*factor); }
};

// A launch of its own, so that no block of the update can see a step count change under it.
template <typename T>
struct CountSteps : AdamWArguments<T> {
  struct Settings {
    double lr, beta1, beta2, eps, weight_decay;
  } settings;

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return 1; }

  LOCKSTEP_HOST_DEVICE void run(int64_t /*block*/, int thread) const {
    static_assert(decltype(this->batch)::kCapacity <= kBlockThreads);
    if (thread >= this->batch.size() || this->skipped()) return;
    const auto& slice = this->batch[thread];
    const double scale = slice.grad_scale * (this->factor != nullptr ? *this->factor : 1);
    this->updates[thread] = AdamWUpdate<T>(settings, ++*slice.step, scale);
  }
};

template <typename T>
struct AdamW : AdamWArguments<T> {
  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return this->batch.blocks(); }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    if (this->skipped()) return;
    const auto place = this->batch.locate(block);
    const auto& slice = this->batch[place.slice];
    const AdamWUpdate<T> update = this->updates[place.slice];
    slice.tiling.walk(place.tile, thread, [&](int64_t at, auto width) {
      auto param = load(slice.param + at, width);
      auto grad = load(slice.grad + at, width);
      auto exp_avg = load(slice.exp_avg + at, width);
      auto exp_avg_sq = load(slice.exp_avg_sq + at, width);
      if (slice.max_exp_avg_sq == nullptr) {
        for (int i = 0; i < width; ++i) update.apply(param[i], grad[i], exp_avg[i], exp_avg_sq[i]);
      } else {
        auto max = load(slice.max_exp_avg_sq + at, width);
        for (int i = 0; i < width; ++i) {
          update.apply_amsgrad(param[i], grad[i], exp_avg[i], exp_avg_sq[i], max[i]);
        }
        store(slice.max_exp_avg_sq + at, max);
      }
      store(slice.param + at, param);
      store(slice.exp_avg + at, exp_avg);
      store(slice.exp_avg_sq + at, exp_avg_sq);
      if (slice.low_precision.data == nullptr) return;
      slice.low_precision.visit([&](auto* low) {
        if constexpr (sizeof(*low) == 2) store_converted(low + at, param);
      });
    });
  }
};

// out = in * scale, or out += in * scale. A null `in` stands for zeros.
struct Assign {
  struct Slice {
    Array out;
    ConstArray in;
    double scale;
    bool adds;
    Tiling tiling;
  };

  Batch<Slice> batch;

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return batch.blocks(); }

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    const auto place = batch.locate(block);
    const Slice& slice = batch[place.slice];
    slice.out.visit([&](auto* to) {
      slice.in.visit([&](auto* from) { run_on(slice, to, from, place.tile, thread); });
    });
  }

  template <typename Out, typename In>
  LOCKSTEP_HOST_DEVICE static void run_on(const Slice& slice, Out* to, const In* from, int64_t tile,
                                          int thread) {
    const auto factor = static_cast<MathType<Out, In>>(slice.scale);
    slice.tiling.walk(tile, thread, [&](int64_t at, auto width) {
      Pack<In, decltype(width)::value> input{};
      if (from != nullptr) input = load(from + at, width);
      Pack<Out, decltype(width)::value> result;
      if (slice.adds) {
        result = load(to + at, width);
        for (int i = 0; i < width; ++i) result[i] = plus_scaled(result[i], input[i], factor);
      } else {
        for (int i = 0; i < width; ++i) result[i] = scaled<Out>(input[i], factor);
      }
      store(to + at, result);
    });
  }
};

// Arrays that are only read.
struct Scan {
  struct Slice {
    ConstArray values;
    double scale;
    Tiling tiling;
  };

  Batch<Slice> batch;

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return batch.blocks(); }

  // Calls visit(value, scale) for each of this thread's elements.
  template <typename Visit>
  LOCKSTEP_HOST_DEVICE void for_each(int64_t block, int thread, const Visit& visit) const {
    const auto place = batch.locate(block);
    const Slice& slice = batch[place.slice];
    slice.values.visit([&](auto* values) {
      slice.tiling.walk(place.tile, thread, [&](int64_t at, auto width) {
        auto pack = load(values + at, width);
        for (int i = 0; i < width; ++i) visit(pack[i], slice.scale);
      });
    });
  }
};

struct SumSquares : Scan {
  double* sums;

  LOCKSTEP_HOST_DEVICE double run(int64_t block, int thread) const {
    double sum = 0;
    for_each(block, thread, [&](auto value, double scale) {
      sum += scaled_square(convert<double>(value), scale);
    });
    return sum;
  }
};

// Adds up the blocks' sums in a fixed order, which atomic additions would not.
struct SumAll {
  const double* values;
  int64_t count;
  double* sums;

  LOCKSTEP_HOST_DEVICE int64_t blocks() const { return 1; }

  LOCKSTEP_HOST_DEVICE double run(int64_t /*block*/, int thread) const {
    double sum = 0;
    for (int64_t i = thread; i < count; i += kBlockThreads) sum += values[i];
    return sum;
  }
};

struct FindNonFinite : Scan {
  bool* found;  // Starts false. Threads that race to write it all write the same.

  LOCKSTEP_HOST_DEVICE void run(int64_t block, int thread) const {
    bool any = false;
    for_each(block, thread, [&](auto value, double /*scale*/) { any |= is_non_finite(value); });
    if (any) *found = true;
  }
};

using Job = std::variant<CountSteps<float>, CountSteps<double>, AdamW<float>, AdamW<double>, Assign,
                         SumSquares, SumAll, FindNonFinite, CrossEntropy, Rope, Gated, PickRows,
                         DotRows, Largest, Fp8Cast, Fp8Restore>;

}  // namespace lockstep::internal::kernels::grid
