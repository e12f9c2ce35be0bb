#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace lockstep::internal::kernels {

// Calls task(0) to task(count - 1) on libtorch's intra-op threads, in any order, and returns when
// all have. Tasks may use raw memory but not tensor operators.
void run_on_thread_pool(int64_t count, c10::function_ref<void(int64_t)> task);

}  // namespace lockstep::internal::kernels
