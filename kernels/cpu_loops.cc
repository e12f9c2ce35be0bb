#include "lockstep/kernels/cpu_loops.h"

#include <array>
#include <numeric>

#include "lockstep/kernels/instruction_sets.h"

// Promises that no iteration of the next loop touches another's elements.
#ifdef __clang__
#define LOCKSTEP_VECTORIZE _Pragma("clang loop vectorize(assume_safety)")
#else
#define LOCKSTEP_VECTORIZE _Pragma("GCC ivdep")
#endif

namespace lockstep::internal::kernels {
namespace {

LOCKSTEP_BEGIN_LOOPS

// By value, so that no store through the arrays can be taken to change the coefficients.
template <typename T>
void adamw_loop(AdamWArrays<T> arrays, AdamWUpdate<T> update, int64_t count) {
  const auto [param, grad, exp_avg, exp_avg_sq, max_exp_avg_sq] = arrays;
  if (max_exp_avg_sq == nullptr) {
    LOCKSTEP_VECTORIZE
    for (int64_t i = 0; i < count; ++i) update.apply(param[i], grad[i], exp_avg[i], exp_avg_sq[i]);
  } else {
    LOCKSTEP_VECTORIZE
    for (int64_t i = 0; i < count; ++i) {
      update.apply_amsgrad(param[i], grad[i], exp_avg[i], exp_avg_sq[i], max_exp_avg_sq[i]);
    }
  }
}

template <typename Out, typename In>
void cast_loop(Out* out, const In* in, double scale, int64_t count) {
  const auto factor = static_cast<MathType<Out, In>>(scale);
  LOCKSTEP_VECTORIZE
  for (int64_t i = 0; i < count; ++i) out[i] = scaled<Out>(in[i], factor);
}

template <typename Out, typename In>
void accumulate_loop(Out* out, const In* in, double scale, int64_t count) {
  const auto factor = static_cast<MathType<Out, In>>(scale);
  LOCKSTEP_VECTORIZE
  for (int64_t i = 0; i < count; ++i) out[i] = plus_scaled(out[i], in[i], factor);
}

template <typename In>
double squared_norm_loop(const In* in, double scale, int64_t count) {
  // The number of running sums fixes the order of the additions, whatever the registers' width.
  constexpr int64_t kLanes = 32;
  std::array<double, kLanes> sums{};
  for (; count >= kLanes; count -= kLanes, in += kLanes) {
    for (int64_t i = 0; i < kLanes; ++i) sums[i] += scaled_square(convert<double>(in[i]), scale);
  }
  for (int64_t i = 0; i < count; ++i) sums[i] += scaled_square(convert<double>(in[i]), scale);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <typename In>
bool any_non_finite_loop(const In* in, int64_t count) {
  int found = 0;  // A bool, or an early exit, would not vectorise.
  for (int64_t i = 0; i < count; ++i) found |= is_non_finite(in[i]);
  return found != 0;
}

LOCKSTEP_END_LOOPS

}  // namespace

InstructionSet best_instruction_set() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return InstructionSet::kAvx512;
  }
  if (__builtin_cpu_supports("avx2")) return InstructionSet::kAvx2;
#endif
  return InstructionSet::kBaseline;
}

std::string_view name_of(InstructionSet set) {
  constexpr std::array<std::string_view, 3> kNames = {"baseline", "AVX2", "AVX512"};
  return kNames.at(static_cast<size_t>(set));
}

template <typename T>
void CpuLoops::adamw(const AdamWArrays<T>& arrays, const AdamWUpdate<T>& update,
                     int64_t count) const {
  run(set_, [&] { adamw_loop(arrays, update, count); });
}

template void CpuLoops::adamw(const AdamWArrays<float>&, const AdamWUpdate<float>&, int64_t) const;
template void CpuLoops::adamw(const AdamWArrays<double>&, const AdamWUpdate<double>&,
                              int64_t) const;

void CpuLoops::cast(Output out, Input in, double scale, int64_t count) const {
  std::visit([&](auto* to, auto* from) { run(set_, [&] { cast_loop(to, from, scale, count); }); },
             out, in);
}

void CpuLoops::accumulate(Output out, Input in, double scale, int64_t count) const {
  std::visit(
      [&](auto* to, auto* from) { run(set_, [&] { accumulate_loop(to, from, scale, count); }); },
      out, in);
}

double CpuLoops::squared_norm(Input in, double scale, int64_t count) const {
  return std::visit(
      [&](auto* values) {
        return run(set_, [&] { return squared_norm_loop(values, scale, count); });
      },
      in);
}

bool CpuLoops::any_non_finite(Input in, int64_t count) const {
  return std::visit(
      [&](auto* values) { return run(set_, [&] { return any_non_finite_loop(values, count); }); },
      in);
}

}  // namespace lockstep::internal::kernels
