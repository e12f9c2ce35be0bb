#include "lockstep/kernels/thread_pool.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

#include <algorithm>
#include <atomic>

namespace lockstep::internal::kernels {

void run_on_thread_pool(int64_t count, c10::function_ref<void(int64_t)> task) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t index = next++; index < count; index = next++) task(index);
  };
  const int64_t threads = std::min<int64_t>(count, at::get_num_threads());
  if (threads <= 1) {
    work();
    return;
  }

  // at::parallel_for is inline OpenMP. Here it would run serially without -fopenmp, and with it
  // might start a second OpenMP runtime beside libtorch's. TensorIterator::for_each is compiled
  // into libtorch, so iterating over one element per thread reaches the pool of any build.
  const at::TensorBase seats = at::detail::empty_cpu({threads}, at::kByte);
  at::TensorIteratorConfig().add_const_input(seats).build().for_each(
      [&](char**, const int64_t*, int64_t, int64_t) { work(); }, /*grain_size=*/1);
}

}  // namespace lockstep::internal::kernels
