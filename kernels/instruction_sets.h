// Each loop is written once, and the compiler vectorises a copy of it per instruction set:
// `flatten` inlines the loop and its arithmetic into a function that `target` lets use wider
// registers. Nothing else gets those instructions, so the linker cannot pick a copy of a shared
// inline function that an older processor would trap on.
#pragma once

#include "lockstep/kernels/cpu_loops.h"

// Clang's `flatten` goes only one call deep, so loops are defined between these two.
#ifdef __clang__
#define LOCKSTEP_BEGIN_LOOPS \
  _Pragma("clang attribute push(__attribute__((always_inline)), apply_to = function)")
#define LOCKSTEP_END_LOOPS _Pragma("clang attribute pop")
#else
#define LOCKSTEP_BEGIN_LOOPS
#define LOCKSTEP_END_LOOPS
#endif

namespace lockstep::internal::kernels {

#ifdef __x86_64__
template <typename Loop>
[[gnu::flatten, gnu::target("avx2")]] auto run_avx2(const Loop& loop) {
  return loop();
}

template <typename Loop>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] auto run_avx512(
    const Loop& loop) {
  return loop();
}
#endif

template <typename Loop>
auto run([[maybe_unused]] InstructionSet set, const Loop& loop) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx512) return run_avx512(loop);
  if (set == InstructionSet::kAvx2) return run_avx2(loop);
#endif
  return loop();
}

}  // namespace lockstep::internal::kernels
