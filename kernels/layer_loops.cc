#include "lockstep/kernels/layer_loops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>
#include <type_traits>

#include "lockstep/kernels/instruction_sets.h"

namespace lockstep::internal::kernels {
namespace {

LOCKSTEP_BEGIN_LOOPS

// Combines term(0) to term(count - 1). The terms of a block are worked out together, and each goes
// to a running total of its own, which fixes the order whatever the registers' width.
template <typename Math, typename Term, typename Combine>
Math fold(int64_t count, Math start, const Term& term, const Combine& combine) {
  constexpr int64_t kLanes = 64;
  std::array<Math, kLanes> totals;
  totals.fill(start);
  int64_t begin = 0;
  for (; begin + kLanes <= count; begin += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) totals[i] = combine(totals[i], term(begin + i));
  }
  for (int64_t i = 0; begin + i < count; ++i) totals[i] = combine(totals[i], term(begin + i));
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t i = 0; i < half; ++i) totals[i] = combine(totals[i], totals[i + half]);
  }
  return totals[0];
}

template <typename Math, typename Term>
Math sum_of(int64_t count, const Term& term) {
  return fold(count, Math{0}, term, std::plus());
}

template <typename T, bool kIsCapped>
void cross_entropy_row(const CrossEntropyCall& call, int64_t row) {
  using Math = MathType<T, T>;
  const int64_t columns = call.columns;
  T* logits = call.logits.as<T>() + (row * call.row_stride);
  const int64_t target = call.targets[row];
  Math& loss = call.losses.as<Math>()[row];
  if (target == call.ignored_target) {
    loss = 0;
    if (call.leaves_gradient) std::fill_n(logits, columns, convert<T>(0.0F));
    return;
  }
  const auto cap = static_cast<Math>(call.soft_cap);
  // Capping keeps the order, so the highest is found before it.
  const Math highest = capped<kIsCapped>(fold(
                                             columns, std::numeric_limits<Math>::lowest(),
                                             [=](int64_t i) { return convert<Math>(logits[i]); },
                                             [](Math a, Math b) { return a > b ? a : b; }),
                                         cap)
                           .value;
  const T chosen = logits[target];
  // Where that loses nothing, each term of the softmax takes its logit's place, to be used again.
  constexpr bool kKeepsTerms = std::is_same_v<T, Math> && !kIsCapped;
  const Math sum = sum_of<Math>(columns, [=](int64_t i) {
    const Math term = exponential(capped<kIsCapped>(logits[i], cap).value - highest);
    if constexpr (kKeepsTerms) logits[i] = term;
    return term;
  });
  loss = std::log(sum) - (capped<kIsCapped>(chosen, cap).value - highest);
  if (!call.leaves_gradient) return;
  const Math weight = call.weights.data == nullptr ? 1 : call.weights.as<Math>()[row];
  const LogitGradient<kIsCapped, Math> gradient{cap, highest, 1 / sum, weight};
  if constexpr (kKeepsTerms) {
    const Math factor = weight / sum;
    for (int64_t i = 0; i < columns; ++i) logits[i] *= factor;
  } else {
    for (int64_t i = 0; i < columns; ++i) logits[i] = gradient(logits[i], /*is_target=*/false);
  }
  logits[target] = gradient(chosen, /*is_target=*/true);
}

template <typename T, typename Math>
void rotate_head(T* __restrict out, const T* in, const Math* cos, const Math* sin, Math sign,
                 int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    T x = in[i];
    T y = in[pairs + i];
    rotate(x, y, cos[i], sign * sin[i]);
    out[i] = x;
    out[pairs + i] = y;
  }
}

template <typename T>
void rope_token(const RopeCall& call, int64_t token) {
  using Math = MathType<T, T>;
  const int64_t angles = token % call.positions * call.pairs;
  for (int64_t head = token * call.heads; head < (token + 1) * call.heads; ++head) {
    const int64_t first = 2 * head * call.pairs;
    rotate_head(call.out.as<T>() + first, call.in.as<T>() + first, call.cos.as<Math>() + angles,
                call.sin.as<Math>() + angles, Math(call.is_inverse ? -1 : 1), call.pairs);
  }
}

template <typename T, Activation kActivation>
void gated_elements(const GatedCall& call, int64_t begin, int64_t end) {
  const T* gate = call.gate.as<T>();
  const T* up = call.up.as<T>();
  const T* gradient = call.gradient.as<T>();
  T* out = call.out.as<T>();
  T* second_out = call.second_out.as<T>();
  if (gradient == nullptr) {
    for (int64_t i = begin; i < end; ++i) out[i] = gated<kActivation>(gate[i], up[i]);
    return;
  }
  for (int64_t i = begin; i < end; ++i) {
    gated_backward<kActivation>(gradient[i], gate[i], up[i], out[i], second_out[i]);
  }
}

template <typename T>
void rms_norm_row(const RmsNormCall& call, int64_t row) {
  using Math = MathType<T, T>;
  const int64_t columns = call.columns;
  const auto reader = [](const T* values) {
    return [values](int64_t i) { return convert<Math>(values[i]); };
  };
  const auto x = reader(call.in.as<T>() + (row * columns));
  const auto weight = reader(call.weight.as<T>());
  T* out = call.out.as<T>() + (row * columns);
  const Math mean_square =
      sum_of<Math>(columns, [=](int64_t i) { return x(i) * x(i); }) / static_cast<Math>(columns);
  const Math scale = 1 / std::sqrt(mean_square + static_cast<Math>(call.eps));
  if (call.gradient.data == nullptr) {
    for (int64_t i = 0; i < columns; ++i) out[i] = convert<T>(x(i) * scale * weight(i));
    return;
  }
  const auto gradient = reader(call.gradient.as<T>() + (row * columns));
  const Math along =
      sum_of<Math>(columns, [=](int64_t i) { return gradient(i) * weight(i) * (x(i) * scale); }) /
      static_cast<Math>(columns);
  for (int64_t i = 0; i < columns; ++i) {
    out[i] = convert<T>(((gradient(i) * weight(i)) - (x(i) * scale * along)) * scale);
  }
  if (call.weight_sums.data == nullptr) return;
  Math* sums = call.weight_sums.as<Math>() + (row / RmsNormCall::kRowsPerSum * columns);
  for (int64_t i = 0; i < columns; ++i) sums[i] += gradient(i) * (x(i) * scale);
}

template <typename T>
void pick_row(const PickRowsCall& call, int64_t row) {
  using Math = MathType<T, T>;
  constexpr int64_t kBlock = 256;
  for (int64_t begin = 0; begin < call.columns; begin += kBlock) {
    const int64_t count = std::min(kBlock, call.columns - begin);
    std::array<Math, kBlock> sums{};
    for (int64_t term = row * call.terms; term < (row + 1) * call.terms; ++term) {
      const T* in = call.in.as<T>() + (call.picks[term] * call.columns) + begin;
      const Math factor = call.factors.data == nullptr ? 1 : call.factors.as<Math>()[term];
      for (int64_t i = 0; i < count; ++i) sums[i] += factor * convert<Math>(in[i]);
    }
    T* out = call.out.as<T>() + (row * call.columns) + begin;
    for (int64_t i = 0; i < count; ++i) out[i] = convert<T>(sums[i]);
  }
}

template <typename T>
void dot_row(const DotRowsCall& call, int64_t pick) {
  using Math = MathType<T, T>;
  const T* left = call.left.as<T>() + (pick / call.terms * call.columns);
  const T* right = call.right.as<T>() + (call.picks[pick] * call.columns);
  call.sums[pick] = sum_of<Math>(
      call.columns, [=](int64_t i) { return convert<Math>(left[i]) * convert<Math>(right[i]); });
}

LOCKSTEP_END_LOOPS

}  // namespace

void run_loop(InstructionSet set, const CrossEntropyCall& call, int64_t begin, int64_t end) {
  call.specialise([&](auto type, auto is_capped) {
    for (int64_t row = begin; row < end; ++row) {
      run(set, [&] { cross_entropy_row<decltype(type), decltype(is_capped)::value>(call, row); });
    }
  });
}

void run_loop(InstructionSet set, const RopeCall& call, int64_t begin, int64_t end) {
  with_type(call.in.dtype, [&](auto type) {
    for (int64_t token = begin; token < end; ++token) {
      run(set, [&] { rope_token<decltype(type)>(call, token); });
    }
  });
}

void run_loop(InstructionSet set, const GatedCall& call, int64_t begin, int64_t end) {
  call.specialise([&](auto type, auto kind) {
    run(set, [&] { gated_elements<decltype(type), decltype(kind)::value>(call, begin, end); });
  });
}

void run_loop(InstructionSet set, const RmsNormCall& call, int64_t begin, int64_t end) {
  with_type(call.in.dtype, [&](auto type) {
    for (int64_t row = begin; row < end; ++row) {
      run(set, [&] { rms_norm_row<decltype(type)>(call, row); });
    }
  });
}

void run_loop(InstructionSet set, const PickRowsCall& call, int64_t begin, int64_t end) {
  with_type(call.in.dtype, [&](auto type) {
    for (int64_t row = begin; row < end; ++row)
      run(set, [&] { pick_row<decltype(type)>(call, row); });
  });
}

void run_loop(InstructionSet set, const DotRowsCall& call, int64_t begin, int64_t end) {
  with_type(call.left.dtype, [&](auto type) {
    for (int64_t pick = begin; pick < end; ++pick)
      run(set, [&] { dot_row<decltype(type)>(call, pick); });
  });
}

}  // namespace lockstep::internal::kernels
