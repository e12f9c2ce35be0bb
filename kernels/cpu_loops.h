// The kernels' inner loops: one thread, raw memory, any alignment. Every instruction set gives the
// bits of arithmetic.h, so ranks on different processors agree.
#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "lockstep/kernels/arithmetic.h"

namespace lockstep::internal::kernels {

// In rising order. A processor that has one has all before it.
enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

InstructionSet best_instruction_set();
std::string_view name_of(InstructionSet set);

using Output = std::variant<double*, float*, BFloat16*, Half*>;
using Input = std::variant<const double*, const float*, const BFloat16*, const Half*>;

template <typename T>
struct AdamWArrays {
  T* param;
  const T* grad;
  T* exp_avg;
  T* exp_avg_sq;
  T* max_exp_avg_sq;  // Null without AMSGrad.
};

// Each loop covers `count` elements. The arrays of one call are disjoint, or `out` is `in`.
class CpuLoops {
 public:
  explicit CpuLoops(InstructionSet set = best_instruction_set()) : set_(set) {}

  // T is float or double.
  template <typename T>
  void adamw(const AdamWArrays<T>& arrays, const AdamWUpdate<T>& update, int64_t count) const;
  void cast(Output out, Input in, double scale, int64_t count) const;
  void accumulate(Output out, Input in, double scale, int64_t count) const;
  double squared_norm(Input in, double scale, int64_t count) const;
  bool any_non_finite(Input in, int64_t count) const;

 private:
  InstructionSet set_;
};

}  // namespace lockstep::internal::kernels
